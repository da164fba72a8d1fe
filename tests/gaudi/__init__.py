"""Tests that stand in for a Gaudi card."""
