"""A strict stand-in for TensorRT-LLM. It refuses what the real one refuses or only warns about, and has its traps.

`api.json` has the names that exist. An "engine" is the loaded tensors, and the plain NumPy decoder runs them.
"""

from tensorrt_llm.llmapi import TorchLLM as LLM

__all__ = ["LLM"]

print("[TensorRT-LLM] TensorRT LLM version: stand-in")
