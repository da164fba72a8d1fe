"""Sparse attention in static shapes."""
