"""Selects the exact top k of each row of scores."""
