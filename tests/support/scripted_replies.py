"""Real chat templates, and an engine whose "model" writes a given text for as long as the masks allow it."""

import json
import re
import time
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, decoders, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend

from support.tiny_tokenizers import SPECIAL, save_tokenizer
from trtkit import SamplingParams
from trtkit.model.limits import Limits
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.text.reply import Preparer
from trtkit.runtime.text.tokenizer import Tokenizer, end_tokens

_TRL = find_spec("trl")
_PATHS = sorted((Path(_TRL.origin).parent / "chat_templates").glob("*.jinja")) if _TRL else []
TEMPLATES = {path.stem: path.read_text(encoding="utf-8") for path in _PATHS if "training" not in path.stem}

# As the models' generation_config.json files have them.
END_TOKENS = [
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<turn|>", "<|tool_response>", "<|observation|>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "</assistant>", "<|eot|>", "<|content_model_end_sampling|>"),
]
_CONTROLS = r'<[|\uff5c][\w\u2581"]+[|\uff5c]?>|<\w+\|>|\[/?(?:INST|THINK|TOOL_CALLS|ARGS)\]|\uff5cDSML\uff5c'
CONTROL_TOKENS = sorted({*re.findall(_CONTROLS, "".join(TEMPLATES.values())), "<|constrain|>", "<|tool_call|>"})
TAG_TOKENS = [f"<{slash}{tag}>" for tag in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
# Merges learnt from this make tokens that straddle the ends of markers and values.
_CORPUS = ['.\n\n<tool_call>\n{"name": "', '"}}\n</', ">\n</parameter>\n<", '", "', '": ', "k>\n\n", " the", "好<"]


def _backend(tags_are_tokens):
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": 290, "special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(**options, max_token_length=4))
    backend.add_special_tokens([*END_TOKENS, *CONTROL_TOKENS])
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in TAG_TOKENS if tags_are_tokens])
    return backend


class Masked(Exception):
    """Holds the text up to the token that was ruled out."""


class ScriptedModel(BaseEngine):
    def __init__(self, folder, templates, tags_are_tokens=True, **config):
        named = [{"name": name, "template": text} for name, text in templates.items()]
        self.folder = save_tokenizer(folder, lambda: _backend(tags_are_tokens), chat_template=named, **config)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END_TOKENS}))
        self.tokenizer = Tokenizer(folder)
        super().__init__(Limits(1, 2**16, 2**16), 2**16, self.tokenizer.size, end_tokens(folder, self.tokenizer))

    def tokens_of(self, text):
        """Up to its first end token. Whatever stands between two zero bytes is spelled out, a character at a time."""
        pieces = [piece for index, part in enumerate(text.split("\0")) for piece in (part if index % 2 else [part])]
        tokens = [token for piece in [*pieces, "</s>"] for token in self.tokenizer.encode(piece, False)]
        return tokens[: next(index for index, token in enumerate(tokens) if token in self.end_tokens) + 1]

    def reply(self, prompt, text, streams=False, **options):
        """The output, or with `streams` the pieces."""
        pieces, tokens = [], self.tokens_of(text)
        on_piece = (lambda piece, _: pieces.append(piece)) if streams else None
        [reply] = Preparer(self, self.tokenizer).replies(prompt, SamplingParams(**options), on_piece)
        request = reply.request
        request.set_first_mask()
        self.masks = 0
        for index, token in enumerate(tokens):
            if (allowed := request.sampling.allowed) is not None:
                self.masks += 1
                if not allowed[token]:
                    self.cancel(request)
                    raise Masked(self.tokenizer.decode(tokens[: index + 1]))
            self._extend(request, token)
            if request.finish_reason:
                break
            if request.constraint:
                request.constraint.ask()
                request.set_mask(request.constraint.mask(time.monotonic() + 60))
        return pieces if streams else reply.output()

    def _remove(self, request):
        if request.constraint:
            request.constraint.close()

    add = step = release = None
