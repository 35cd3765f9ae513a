"""The `trtllm` backend: engines made by TensorRT-LLM's own `trtllm-build`."""
