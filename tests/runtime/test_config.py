import inspect

import pytest
import typer

from trtkit import LLM, TrtkitError
from trtkit.cli import app
from trtkit.runtime.config import option_defaults, parse_options


def test_llm_and_the_serve_command_offer_every_option():
    defaults = option_defaults()
    assert list(inspect.signature(LLM).parameters) == ["model", *defaults]
    offered = {option.name: option.default for option in typer.main.get_command(app).commands["serve"].params}
    assert {name: offered[name] for name in defaults} == defaults
    with pytest.raises(TypeError, match="max_tokens"):
        LLM("model", max_tokens=3)


def test_stored_options_are_read_as_their_fields_types():
    texts = {"draft": "7", "threads": "2", "prompt_lookup": "False", "device": "cpu", "max_queue": "0"}
    parsed = {"draft": "7", "threads": 2, "prompt_lookup": False, "device": "cpu", "max_queue": 0}
    assert parse_options(texts, max_queue=int) == parsed


@pytest.mark.parametrize(
    ("texts", "message"),
    [({"threads": "true"}, "whole number"), ({"prompt_lookup": "no"}, "true or false"), ({"thread": "1"}, "Unknown")],
)
def test_a_stored_option_that_is_not_understood_is_refused(texts, message):
    with pytest.raises(TrtkitError, match=message):
        parse_options(texts)
