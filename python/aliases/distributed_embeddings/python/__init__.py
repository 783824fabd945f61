"""Holds `layers` and `ops`."""
