"""TensorRT-LLM: what it supports, engines made by its own `trtllm-build`, and weights for its PyTorch backend."""
