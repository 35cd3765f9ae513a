"""Text to calibrate or measure on, as windows of token ids, written by the model itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.progress import progress
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.text.prompts import Prompt, token_ids
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.text_files import copy_text_files

Windows = list[list[int]]

# Spread over the kinds of text that a model meets, as each drives different channels to their extremes.
_OPENINGS = (
    "The history of the printing press begins",
    "import sys\n\n\ndef main(arguments):\n",
    "It was nearly midnight when the ferry finally",
    "Theorem. Every bounded sequence of real numbers has a convergent subsequence.\nProof.",
    "Le château fut construit au début du",
    "Abstract. We study the effect of",
    '{"id": 4172, "name": "',
    "人工智能是计算机科学的一个分支",
    "Shares fell 3.2% on Tuesday after the company",
    "Ingredients:\n- 250 g flour\n-",
    "#include <stdio.h>\n\nstatic int",
    "Die Stadt liegt am Ufer des",
    "1. DEFINITIONS. In this Agreement,",
    "| Year | Population | Change |\n|---|---|---|\n| 1950 |",
    "The patient, a 54-year-old woman, presented with",
    "hey, anyone know why my",
)
_REQUESTS = (
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists, with tests.",
    "A train covers 180 km in 2.5 hours. How far does it get in 40 minutes? Show each step.",
    "Write a short story about a lighthouse keeper.",
    "¿Cuáles son las principales causas de la inflación?",
    "Draft an email that asks a supplier to correct an invoice.",
    "Compare SQL and document databases in a table.",
    "日本の四季について説明してください。",
    "Plan three days in Lisbon on a small budget.",
    "Why does this fail? TypeError: 'NoneType' object is not subscriptable",
    "Write a poem about the first snow.",
    "Summarise the causes of the First World War.",
    "Расскажи, как устроена Солнечная система.",
    "Give me a JSON schema for a library's catalogue.",
    "I can't sleep before exams. What should I do?",
    "Is it ever right to lie? Argue both sides.",
)
_PROMPTS: tuple[Prompt, ...] = tuple(
    prompt
    for opening, request in zip(_OPENINGS, _REQUESTS, strict=True)
    for prompt in (opening, {"messages": [{"role": "user", "content": request}]})
)


def own_prompts(
    engine: BaseEngine, tokenizer: Tokenizer | None, count: int, length: int, prompts: Sequence[Prompt] = _PROMPTS
) -> Windows:
    """The prompts in turn, each shorter than `length`. Without a chat template, a conversation is its last message."""
    if tokenizer is None:
        return [[index * engine.vocab_size // count] for index in range(count)]
    windows = Windows()
    for prompt in islice(cycle(prompts), count):
        if isinstance(prompt, Mapping) and not tokenizer.has_chat_template:
            prompt = prompt["messages"][-1]["content"]
        windows.append(list(token_ids(prompt, tokenizer, length)[: length - 1]))
    return windows


def own_windows(
    engine: BaseEngine,
    tokenizer: Tokenizer | None,
    count: int,
    length: int,
    seed: int = 0,
    *,
    prompts: Sequence[Prompt] = _PROMPTS,
    temperatures: Sequence[float] = (1.0,),
) -> Windows:
    """Each is a prompt and the model's sampled continuation. Another `seed` gives other continuations."""
    requests = []
    for index, prompt in enumerate(own_prompts(engine, tokenizer, count, length, prompts)):
        params = SamplingParams(
            max_tokens=length - len(prompt),
            temperature=temperatures[index % len(temperatures)],
            ignore_eos=True,
            seed=seed * count + index,
        )
        requests.append(engine.prepare(prompt, params))
    with progress("Letting the model write its own text", sum(length - len(x.tokens) for x in requests)) as advance:
        for request in requests:
            request.listener = partial(_count_token, advance)
            engine.add(request)
        for request in requests:
            while request.finish_reason is None:
                engine.step()
            if request.error:
                raise TrtkitError(f"The model cannot write its own text. {request.error}")
    return [list(request.tokens) for request in requests]


def _count_token(advance: Callable[[float], None], *_: object) -> bool:
    advance(1)
    return False


def model_tokenizer(model: Model, scratch: Path) -> Tokenizer | None:
    """Its files are put together in `scratch`."""
    if not (scratch / "tokenizer.json").exists():
        copy_text_files(model.folders[0], scratch, *model.folders[1:])
    return Tokenizer(scratch) if (scratch / "tokenizer.json").exists() else None
