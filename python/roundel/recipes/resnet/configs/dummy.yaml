# The `imagenet` recipe on blank images, to measure speed without a data set.
train_dataset:
  builder: synthetic
  batch_size: 256  # On each rank.
  dtype: bfloat16
validation_dataset:
  builder: synthetic
  batch_size: 256
model:
  model_params:
    rescale_inputs: true
  loss:
    label_smoothing: 0.1
  optimizer:
    name: momentum
    momentum: 0.9
  learning_rate:
    # Rises to 0.1 for each 256 images of the global batch, and falls tenfold at each boundary.
    name: stepwise
    warmup_epochs: 5
    boundaries: [30, 60, 80]
train:
  epochs: 90
  resume_checkpoint: true
evaluation:
  epochs_between_evals: 1
