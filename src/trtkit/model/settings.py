"""Allow-lists over a `ModelSpec`'s settings.

A setting that is not listed must have its default value, so a new field is refused until someone lists it. Names are
dotted: "rope.base" is a field of `rope`, and "overrides.rope" means that layers may differ in `rope`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from trtkit.model.spec import ModelSpec

ANY = None
AllowList = Mapping[str, "tuple[object, ...] | None"]  # for each setting, the values that it may have


def any_value(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, ANY)


def also_by_layer(allowed: AllowList, *settings: str) -> dict[str, Any]:
    """Lets layers differ in `settings`, within the same values."""
    return {**allowed, **{f"overrides.{name}": allowed[name] for name in allowed if name.split(".")[0] in settings}}


def unlisted_setting(spec: ModelSpec, allowed: AllowList) -> str | None:
    """The first setting that is not allowed, with its value."""
    for name, value, default in _settings(spec):
        values = allowed.get(name, (default,))
        if values is not ANY and not any(_same(value, other) for other in values):
            if name.startswith("overrides."):
                return f"layers that differ in {name.removeprefix('overrides.')}"
            return name if is_dataclass(value) else f"{name} = {value}"
    return None


def _settings(spec: ModelSpec) -> Iterator[tuple[str, Any, Any]]:
    """Each setting's dotted name, its value and its default."""
    # What a backend works out from the other settings, unless it reads these.
    derived = {
        "head_size": spec.hidden_size / spec.heads,
        "attention_scale": spec.head_size**-0.5,
        "dims": spec.head_size,
        "norm_eps": spec.norm_eps,
    }

    def within(part: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
        for field in fields(part) if is_dataclass(part) else ():
            if field.name != "overrides":
                yield prefix + field.name, getattr(part, field.name), derived.get(field.name, field.default)
                yield from within(getattr(part, field.name), f"{prefix}{field.name}.")

    yield from within(spec, "")
    for override in spec.overrides:
        yield f"overrides.{override.setting}", override.value, MISSING
        yield from within(override.value, f"overrides.{override.setting}.")


def _same(value: object, other: object) -> bool:
    return math.isclose(value, other) if isinstance(value, float) and isinstance(other, float) else value == other
