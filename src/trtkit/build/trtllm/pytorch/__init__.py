"""The `trtllm-pytorch` backend: weights in the layout that TensorRT-LLM's PyTorch backend loads."""
