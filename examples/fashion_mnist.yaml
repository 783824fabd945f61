# A few minutes of ResNet-50 with LARS on two CPU cores. fashion_mnist_records.py writes the data.
train_dataset:
  image_size: 32
  num_classes: 10
  batch_size: 64
validation_dataset:
  batch_size: 250
model:
  loss:
    label_smoothing: 0.1
  optimizer:
    name: lars
  learning_rate:
    name: polynomial
    initial_lr: 1.0
    scale_by_batch_size: 0
    warmup_epochs: 1
train:
  epochs: 4
  steps: 50
  time_history:
    log_steps: 25
evaluation:
  epochs_between_evals: 4
