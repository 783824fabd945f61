# Some minutes of ResNet-50 on two CPU cores. fashion_mnist_records.py writes the data.
train_dataset:
  image_size: 32
  num_classes: 10
  batch_size: 32
validation_dataset:
  batch_size: 250
model:
  model_params:
    use_l2_regularizer: false
  loss:
    label_smoothing: 0.1
  optimizer:
    name: adam  # Of the optimizers, it needs the least tuning for so few steps.
    epsilon: 1e-7
  learning_rate:
    name: polynomial
    initial_lr: 0.001
    scale_by_batch_size: 0
    warmup_epochs: 0.5
train:
  epochs: 4
  steps: 100
  time_history:
    log_steps: 100
evaluation:
  epochs_between_evals: 4
