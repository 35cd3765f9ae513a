"""A Hugging Face config.json, read with checked types, in the spellings of transformers 4 and 5."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from trtkit.errors import TrtkitError
from trtkit.model.layers import Activation

Choice = TypeVar("Choice")

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
MAX_REPEATS = 4096  # layers, heads or experts: planning takes time for each, so an absurd count is refused first


class NoFamilyError(TrtkitError):
    """The config may well be sound, but no family implements it. transformers' own class may."""

    def __init__(self, message: str, cause: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause  # a clause, without the model's name
        self.setting = setting  # the one that the model's family refused, if it has one


class Config:
    """Each getter takes what a missing or null setting stands for, and without that demands the setting."""

    def __init__(self, fields: Mapping[str, Any], owner: str) -> None:
        self.fields, self.owner = fields, owner
        self.read: set[str] = set()  # the keys that someone has asked for

    def respelled(self, **fields: Any) -> Config:
        """The same config with these values, for code that knows a setting by another name or in another form."""
        config = Config({**self.fields, **fields}, self.owner)
        config.read = self.read
        return config

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        value = self.fields.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31) -> int:
        def valid(value: Any) -> bool:
            return _is_number(value) and least <= value <= most and value == int(value)

        return int(self._checked(key, default, valid, f"a whole number from {least} to {most}"))

    def layers(self, key: str = "num_hidden_layers") -> int:
        return self.count(key, most=MAX_REPEATS)

    def even_head_size(self, hidden_size: int, heads: int) -> int:
        if hidden_size % heads:
            raise self.error(f"a hidden size of {hidden_size} cannot be divided among {heads} heads")
        return hidden_size // heads

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, _is_positive, "a positive number"))

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == length and all(map(_is_positive, value))

        return tuple(map(float, self._checked(key, None, valid, f"a list of {length} positive numbers")))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._checked(key, default, lambda value: value in (True, False), "true or false"))

    def choice(self, key: str, choices: Mapping[str, Choice], default: str | None = None) -> Choice:
        expected = "one of " + ", ".join(choices)
        if isinstance(value := self.get(key), str) and value not in choices:
            raise self.not_implemented(f"{key} is {_shown(value)}, and it must be {expected}", key)
        return choices[self._checked(key, default, lambda value: isinstance(value, str) and value in choices, expected)]

    def choices(self, key: str, choices: Mapping[str, Choice], default: Sequence[str]) -> list[Choice]:
        """One for each layer, as `default` has."""

        def valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == len(default) and all(isinstance(x, str) for x in value)

        names = self._checked(key, default, valid, f"a list of {len(default)} names")
        if unknown := sorted(set(names) - choices.keys()):
            raise self.not_implemented(f"{key} has {_shown(unknown[0])}, and may have only {', '.join(choices)}", key)
        return [choices[name] for name in names]

    def activation(self, key: str, default: str | None = None) -> Activation:
        return self.choice(key, ACTIVATIONS, default)

    def section(self, key: str) -> Config:
        return Config(self._checked(key, {}, lambda value: isinstance(value, dict), "an object"), self.owner)

    def windows(self, layers: int, is_windowed: Callable[[int], bool]) -> tuple[int, ...]:
        """Each layer's sliding window. `layer_types`, where the config has it, overrules `is_windowed`."""
        kinds = ("full_attention", "sliding_attention")

        def valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == layers and all(kind in kinds for kind in value)

        usual = [kinds[is_windowed(layer)] for layer in range(layers)]
        types = self._checked("layer_types", usual, valid, f"{layers} of {' or '.join(kinds)}")
        size = self.count("sliding_window", 0, least=0)
        windows = tuple(size * kinds.index(kind) for kind in types)
        return windows if any(windows) else ()

    def require(self, settings: Mapping[str, Any]) -> None:
        """Refuses any other value for settings that would change the arithmetic. transformers may implement it."""
        for key, value in settings.items():
            if self.get(key, value) != value and (value is None or _same_kind(self.get(key), value)):
                raise self.not_implemented(self._only(key, value), key)
        self.demand(settings)

    def demand(self, settings: Mapping[str, Any]) -> None:
        """Likewise, where no other value can work at all."""
        for key, value in settings.items():
            if self.get(key, value) != value:
                raise self.error(self._only(key, value))

    def _only(self, key: str, value: Any) -> str:
        return f"{key} is {_shown(self.get(key))}, and only {_shown(value)} is supported"

    def not_implemented(self, problem: str, key: str) -> NoFamilyError:
        value = f" = {_shown(self.fields[key])}" if key in self.fields else ""
        return NoFamilyError(str(self.error(problem)), f"trtkit's decoder does not implement {key}{value}", key)

    def error(self, problem: str) -> TrtkitError:
        return TrtkitError(f"Cannot use the config of {self.owner}: {problem}.")

    def _checked(self, key: str, default: Any, valid: Callable[[Any], bool], expected: str) -> Any:
        value = self.fields.get(key)
        if value is None and default is None:
            raise self.error(f"{key} is missing")
        if value is not None and not valid(value):
            raise self.error(f"{key} is {_shown(value)}, and it must be {expected}")
        return self.get(key, default)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e300


def _same_kind(value: Any, other: Any) -> bool:
    return type(value) is type(other) or (_is_number(value) and _is_number(other))


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."
