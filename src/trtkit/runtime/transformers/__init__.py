"""The `transformers` backend: its own model code, with packed weights, under our scheduler."""
