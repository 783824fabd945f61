"""What Horovod shares between its frameworks."""
