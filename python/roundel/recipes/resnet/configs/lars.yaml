# ResNet-50 v1.5 on ImageNet TFRecords with LARS, for global batches of thousands of images.
train_dataset:
  builder: records
  batch_size: 256  # On each rank.
  dtype: bfloat16
validation_dataset:
  builder: records
  batch_size: 256
model:
  model_params:
    rescale_inputs: true
    use_l2_regularizer: false  # LARS decays the weights itself.
  loss:
    label_smoothing: 0.1
  optimizer:
    name: lars
    momentum: 0.9
    weight_decay: 0.0002
    epsilon: 0.0
  learning_rate:
    name: polynomial
    # Zero and null choose the peak and the warm-up by the global batch: 10 and 5 epochs below 16384.
    initial_lr: 0.0
    warmup_epochs: null
train:
  epochs: 90
  resume_checkpoint: true
evaluation:
  epochs_between_evals: 1
