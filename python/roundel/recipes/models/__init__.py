"""Names, fetches, builds and stores the models."""
