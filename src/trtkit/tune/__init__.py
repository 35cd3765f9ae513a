"""Finds what a recipe needs by running the model."""
