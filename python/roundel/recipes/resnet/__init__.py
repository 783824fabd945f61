"""`roundel resnet`: ResNet-50 v1.5 from scratch. See docs/resnet.md."""
