"""The options of an engine. The command line reads this list as it starts, so importing it must cost nothing."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

from trtkit.errors import TrtkitError

if TYPE_CHECKING:
    from trtkit.build.backend import Feature
    from trtkit.build.choice import Demands
    from trtkit.convert.lora import Adapter

LIMIT_OPTIONS = ("max_batch_size", "max_seq_len", "max_num_tokens")
_BOOLEANS = {"true": True, "false": False}
_EXPECTED = {bool: "true or false", int: "a whole number", dict: "a JSON object"}


@dataclass(frozen=True)
class EngineConfig:
    """What `LLM`, the servers, `bench` and their commands all take. None leaves a choice to the model or machine."""

    model: str | Path
    _: KW_ONLY
    quant: str | None = None
    layers: str | None = None
    kv_cache: str = "auto"
    backend: str = "auto"
    device: str = "auto"
    logits: bool = False
    max_batch_size: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int | None = None
    kv_cache_tokens: int | None = None
    threads: int | None = None
    prompt_lookup: bool | None = None
    draft: str | Path | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    loras: Mapping[str, str | Path] | None = None  # PEFT adapters, by the names that requests choose them with

    def __post_init__(self) -> None:
        """Refuses a misspelling before anything is downloaded."""
        from trtkit.build.backends import backends_for
        from trtkit.model.kv_format import KvFormat
        from trtkit.model.recipe import DEFAULT_LAYERS, Recipe

        for name in (*LIMIT_OPTIONS, "kv_cache_tokens", "threads", "tp", "pp", "ep"):
            if (size := getattr(self, name)) is None:
                continue
            if not (isinstance(size, Integral) and int(size) >= 1):
                raise TrtkitError(f"{name} must be a whole number, 1 or more, not {size!r}.")
            object.__setattr__(self, name, int(size))  # it may be one of NumPy's
        object.__setattr__(self, "loras", _checked_loras(self.loras))
        backends_for(self.backend)
        check_device(self.device)
        Recipe(self.quant or "none", self.layers or DEFAULT_LAYERS, kv_cache=KvFormat(self.kv_cache))

    @property
    def limits(self) -> dict[str, int]:
        """The fields of `Limits` that were asked for."""
        return {name: size for name in LIMIT_OPTIONS if (size := getattr(self, name)) is not None}

    @property
    def speculates(self) -> bool:
        """Whether speculative decoding was asked for, and so must be there."""
        return bool(self.prompt_lookup) or self.draft is not None

    @property
    def split(self) -> dict[str, Any]:
        """Empty if no size is given. Otherwise the sizes left out are 1, and tp is at least ep."""
        if (self.tp, self.pp, self.ep) == (None, None, None):
            return {}
        return {"tp": self.tp or self.ep or 1, "pp": self.pp or 1, "ep": self.ep or 1}

    @cached_property
    def adapters(self) -> dict[str, Adapter]:
        """`loras`, downloaded if need be. `demands` reads them, so a bad one is refused before any engine is built."""
        if not self.loras:
            return {}
        from trtkit.convert.lora import Adapter

        return {name: Adapter(adapter) for name, adapter in self.loras.items()}

    @property
    def demands(self) -> Demands:
        from trtkit.build.choice import Demands

        wanted: dict[Feature, bool] = {
            "speculation": self.speculates,
            "logits": self.logits,
            "splitting": any(size > 1 for size in self.split.values()),
            "lora": bool(self.loras),
        }
        features = tuple(feature for feature, is_wanted in wanted.items() if is_wanted)
        modules = frozenset(name.rpartition(".")[2] for adapter in self.adapters.values() for name in adapter.updates)
        return Demands(self.backend, self.device, self.kv_cache, features, tuple(self.split.items()), modules)

    def chosen_options(self) -> dict[str, Any]:
        """Those that do not have their defaults."""
        return {name: value for name, default in option_defaults().items() if (value := getattr(self, name)) != default}

    def refuse(self, names: tuple[str, ...], command: str) -> None:
        if given := self.chosen_options().keys() & names:
            raise TrtkitError(f"{command} does not take {min(given)}. Leave it out.")


def option_defaults() -> dict[str, Any]:
    return {field.name: field.default for field in fields(EngineConfig) if field.kw_only}


def check_device(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise TrtkitError(f"Unknown device {device!r}. Choose auto, cpu or cuda.")


def _checked_loras(loras: object) -> dict[str, str | Path] | None:
    if loras is None:
        return None
    if not (isinstance(loras, Mapping) and all(isinstance(adapter, str | Path) for adapter in loras.values())):
        raise TrtkitError(f"loras must map names to adapters' folders or hub ids, not {loras!r:.100}.")
    for name in loras:
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise TrtkitError(f"{name!r:.100} cannot name an adapter. Use printable text.")
    return dict(loras) or None


def parse_options(texts: Mapping[str, str], **other_types: type) -> dict[str, Any]:
    """Options that were stored as text, each read as its field's type. `other_types` are the caller's own options."""
    hints = get_type_hints(EngineConfig)
    types = {name: (*get_args(hints[name]), hints[name])[0] for name in option_defaults()}
    types |= {"loras": dict, **other_types}
    if unknown := texts.keys() - types.keys():
        raise TrtkitError(f"Unknown option {min(unknown)!r}. Choose from {', '.join(types)}.")
    return {name: _parsed(name, text, types[name]) for name, text in texts.items()}


def _parsed(name: str, text: str, kind: type) -> Any:
    try:
        if kind is dict:
            return {**json.loads(text)}
        return _BOOLEANS[text.strip().lower()] if kind is bool else kind(text)
    except (KeyError, ValueError, TypeError):
        raise TrtkitError(f"{name} must be {_EXPECTED[kind]}, not {text!r}.") from None
