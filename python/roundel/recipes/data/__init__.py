"""Reads labelled samples and inputs from folders, CSV files and TensorFlow Datasets."""
