"""A tiny random chat model, for tests of everything around the arithmetic."""

from support.tiny_models import save_tiny_model
from support.tiny_tokenizers import byte_level, save_tokenizer


def save_chat_model(folder, **config):
    return save_tokenizer(save_tiny_model("llama", folder, vocab_size=byte_level().get_vocab_size(), **config))
