"""Requests on TensorRT-LLM's own runtime."""
