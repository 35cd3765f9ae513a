"""Which tokens of a conversation are scored, with real chat templates."""

import pytest

from support.scripted_replies import TEMPLATES, ScriptedModel
from trtkit.measure.chat_logs import assistant_turns, conversation_tokens

if not TEMPLATES:
    pytest.skip("needs trl's templates: pip install --no-deps trl", allow_module_level=True)

PICKY = (
    "{% if messages[-1].content == 'Q2' %}{{ raise_exception('No') }}{% endif %}"
    "{% for x in messages %}{{ x.role }}={{ x.content }};{% endfor %}{{ 'assistant=' if add_generation_prompt }}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"k": 1}'}}
SYSTEM, RESULT = {"role": "system", "content": "S"}, {"role": "tool", "tool_call_id": "1", "content": "R"}
Q1, Q2, Q3 = ({"role": "user", "content": f"Q{number}"} for number in (1, 2, 3))
A1, A2 = ({"role": "assistant", "content": f"A{number}"} for number in (1, 2))
CALLING = {"role": "assistant", "reasoning_content": "Hm. " * 200, "tool_calls": [CALL]}
THOUGHT = {"reasoning_content": "Hm"}
QWEN_CALL = '<tool_call>\n{"name": "f", "arguments": {"k": 1}}\n</tool_call><|im_end|>'
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    names = ("qwen3", "gptoss", "llama3_1", "gemma4", "mistral_nemo")
    return ScriptedModel(tmp_path_factory.mktemp("model"), {name: TEMPLATES[name] for name in names} | {"picky": PICKY})


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("qwen3", [Q1, A1 | THOUGHT, Q2, A2 | THOUGHT], ["A1<|im_end|>", "<think>\nHm\n</think>\n\nA2<|im_end|>"]),
        # A1 followed reasoning that is gone.
        ("qwen3", [Q1, CALLING, RESULT, A1, Q2, A2, Q3], [QWEN_CALL, "A2<|im_end|>"]),
        # Its earlier turns close with <|end|>, which is no end token.
        ("gptoss", [Q1, A1 | THOUGHT, Q2, A2, Q3], [f"{FINAL}A1", f"{FINAL}A2"]),
        (
            "gptoss",
            [Q1, CALLING, RESULT, A1],
            [' to=functions.f<|channel|>commentary json<|message|>{"k": 1}<|call|>', "A1<|return|>"],
        ),
        (
            "llama3_1",
            [SYSTEM, Q1, CALLING, RESULT, A1, Q2],
            ['{"name": "f", "parameters": {"k": 1}}<|eot_id|>', "A1<|eot_id|>"],
        ),
        ("gemma4", [SYSTEM, Q1, A1, Q2, A2], ["A1<turn|>", "A2<turn|>"]),
        # The system message moves to the last question, and is dropped once that is answered.
        ("mistral_nemo", [SYSTEM, Q1, A1, Q2, A2], ["A2</s>"]),
        ("picky", [Q1, A1, Q2, A2, Q3, A1, Q3], ["A1;", "A1;"]),
    ],
)
def test_only_the_assistants_tokens_are_scored(model, template, messages, expected):
    tokenizer, entry = model.tokenizer, {"messages": messages, "chat_template_kwargs": {"chat_template": template}}
    entry["tools"] = TOOLS if CALLING in messages else None
    tokens = conversation_tokens(entry, tokenizer)
    turns = assistant_turns(entry, tokens, tokenizer, model.end_tokens)
    assert [tokenizer.decode(tokens[turn.start : turn.stop]) for turn in turns] == expected

    cut = turns[-1].stop - 1
    assert assistant_turns(entry, tokens[:cut], tokenizer, model.end_tokens) == [*turns[:-1], turns[-1][:-1]]
