"""Model repositories for Triton Inference Server, and the Python model that runs in them."""
