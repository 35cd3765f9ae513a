"""Paged attention on a GPU."""
