"""Scoring language fields."""
