"""Stores, scores and selects keys in static shapes."""
