"""The vocabulary of every stage: what a model is, and how it is stored."""
