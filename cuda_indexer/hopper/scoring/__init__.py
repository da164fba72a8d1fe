"""Scores query rows against paged keys."""
