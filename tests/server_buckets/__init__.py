"""Tests of the buckets for a Gaudi server."""
