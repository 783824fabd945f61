"""Holds `embedding_lookup_ops`."""
