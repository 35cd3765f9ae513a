"""Features that are each tested alone, in one request, on the native kernels."""

from dataclasses import replace

import pytest

from support import schemas
from support.adapters import save_adapter
from support.speculation import eager
from support.tiny_models import save_tiny_model
from support.tiny_tokenizers import TEMPLATE, byte_level, save_tokenizer, sentencepiece
from trtkit import LLM, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

USER = {"role": "user", "content": "ab" * 20}
WITH_TOOLS = '{% if tools %}<call>{"name": "f", "arguments": {"a": 1}}</call>{{ tools | tojson }}{% endif %}' + TEMPLATE
TOOL = {"type": "function", "function": {"name": "f", "parameters": schemas.record({"a": {"enum": [1, 2]}})}}


def test_draft_tokens_batching_and_preemption_change_no_reply_of_a_hybrid(tmp_path):
    sizes = {"vocab_size": byte_level().get_vocab_size(), "max_position_embeddings": 1024}
    model = save_tokenizer(save_tiny_model("qwen3_next", tmp_path / "model", **sizes), chat_template=WITH_TOOLS)
    save_adapter(model, tmp_path / "adapter", target_modules=["in_proj_qkvz", "out_proj", "q_proj"])
    options = {"quant": "none", "loras": {"a": tmp_path / "adapter"}, "threads": 1}

    def replies(llm):
        token_id = llm.tokenizer.token_id
        bias = {token_id("a"): 10, token_id("b"): 10, token_id("<"): 8, token_id("</s>"): 9}
        free = SamplingParams(seed=1, n=2, min_tokens=40, max_tokens=90, logit_bias=bias)
        chat = {"messages": [USER], "tools": [TOOL]}
        prompts = [chat, chat | {"lora": "a"}, chat | {"tool_choice": "required", "lora": "a"}, USER["content"]]
        results = llm.generate(prompts, [free, replace(free, prompt_logprobs=1), free, free])
        assert not any(result.error for result in results)
        assert all(len(output.token_ids) > free.min_tokens for result in results for output in result.outputs)
        assert all(output.tool_calls for output in results[2].outputs)
        return [([output.token_ids for output in result.outputs], result.prompt_logprobs) for result in results]

    with LLM(model, **options, prompt_lookup=False, max_batch_size=1) as llm:
        expected = replies(llm)
    with LLM(model, **options, kv_cache_tokens=768) as llm:
        speculator, scheduler = eager(llm).engine.speculator, llm.engine.scheduler
        preempted, preempt = [], scheduler._preempt
        scheduler._preempt = lambda request: preempted.append(request) or preempt(request)
        assert replies(llm) == expected
    assert preempted and 0 < speculator.num_accepted_tokens < speculator.num_draft_tokens


def test_a_continued_message_keeps_the_space_before_its_next_word(tmp_path):
    """This tokenizer drops the space that begins a text, as it should for a new turn."""
    model = save_tiny_model("llama", tmp_path, vocab_size=sentencepiece().get_vocab_size())
    with LLM(save_tokenizer(model, sentencepiece), quant="none") as llm:
        params = SamplingParams(max_tokens=2, logit_bias={llm.tokenizer.token_id("▁the"): 100})
        begun = [USER, {"role": "assistant", "content": "a"}]
        for template in (TEMPLATE, "{# <think> #}" + TEMPLATE):  # the second one's replies are parsed
            llm.tokenizer.set_chat_template(template)
            assert llm.chat([USER], params)[0].outputs[0].content == "the the"
            assert llm.chat(begun, params, continue_final_message=True)[0].outputs[0].content == " the the"
