from tensorrt_llm.quantization import LayerQuantConfig

__all__ = ["LayerQuantConfig"]
