"""Holds `dist_model_parallel` and `embedding`."""
