"""From a Hugging Face model to a quantized, served engine."""
