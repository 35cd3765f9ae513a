from tensorrt_llm.llmapi import EngineLLM as LLM

__all__ = ["LLM"]
