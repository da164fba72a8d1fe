"""Reads model configs, and serves what sets one family apart from another."""
