"""Runs a trained model: predictions, scores and timings."""
