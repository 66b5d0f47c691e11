"""The training engine, its recipes and its entry files."""
