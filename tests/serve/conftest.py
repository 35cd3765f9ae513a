import pytest

from support.tiny_models import save_tiny_model
from support.tiny_tokenizers import byte_level, save_tokenizer
from trtkit import LLM


@pytest.fixture(scope="package")
def llm(tmp_path_factory):
    """The reference for the servers, which open its engine. Its longest reply takes many seconds."""
    sizes = {"vocab_size": byte_level().get_vocab_size(), "max_position_embeddings": 2**16}
    model = save_tokenizer(save_tiny_model("llama", tmp_path_factory.mktemp("chat"), **sizes))
    with LLM(model, quant="none", device="cpu", max_seq_len=2**16, max_batch_size=8, threads=1) as llm:
        yield llm
