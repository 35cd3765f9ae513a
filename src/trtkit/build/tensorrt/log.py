"""What TensorRT says: its faults, and the kernels of a plan, which tell the fusions that it really made."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from trtkit.errors import TrtkitError


class Message(NamedTuple):
    severity: str
    text: str


class Library(NamedTuple):
    """TensorRT keeps the first logger that it is given, so a process has one."""

    api: Any
    logger: Any
    messages: list[Message]

    def check(self, what: str, succeeded: object = True) -> None:
        """TensorRT may drop part of a graph, log that, and still return a plan."""
        found = faults(self.messages)
        if found or not succeeded:
            self.messages.clear()
            raise TrtkitError(f"TensorRT could not {what}: {' '.join(found[:3])[:900] or 'it gave no reason'}")


@cache
def open_library(name: str) -> Library:
    try:
        api = import_module(name)
    except (ImportError, OSError) as error:
        raise TrtkitError(f"Importing {name} fails ({error}). Install it again.") from error
    messages: list[Message] = []

    class Logger(api.ILogger):  # type: ignore[name-defined,misc]
        def log(self, severity: Any, text: str) -> None:
            if severity.name not in ("INFO", "VERBOSE") or "LayerType: " in text:
                messages.append(Message(severity.name, text))

    return Library(api, Logger(), messages)


def faults(messages: Iterable[Message]) -> list[str]:
    return [
        text
        for severity, text in messages
        if "ERROR" in severity or (severity == "WARNING" and re.search("unused|not used", text, re.IGNORECASE))
    ]


class PlanKernel(NamedTuple):
    name: str
    nodes: list[str]  # the graph's, which it computes

    def has(self, pattern: str) -> bool:
        return any(re.search(pattern, node) for node in self.nodes)


def kernels(listing: str) -> Iterator[PlanKernel]:
    """Those of every profile. The listing's format is no promise of TensorRT's, so nothing fails if it changes."""
    for line in listing.splitlines():
        if found := re.match(r"\s*Name: (.+?), LayerType: ", line):
            yield PlanKernel(found[1], re.findall(r"\[ONNX Layer: ([^\] ]+)", line))


# For each fusion, the nodes that it is about, and the node or kernel name that must come with each.
_FUSIONS = {
    "QKV as one GEMM": (r"qkv/MatMul", r"qkv/MatMul"),
    "dequantize + GEMM": (r"/DequantizeLinear", r"/MatMul"),
    "attention as one kernel": (r"/Attention", r"mha"),
    "residual add + norm": (r"_norm/Add", r"Normalization"),
    "activation + gating": (r"ffn\.gate/Mul", r"ffn\.gate/(Sigmoid|Gelu|Relu)"),
}


def fusions(listing: str, nodes: Iterable[str]) -> dict[str, str | None]:
    """Each fusion that the graph's `nodes` allow, with None if TensorRT made it at every place, or else why not."""
    listed, nodes = list(kernels(listing)), list(nodes)
    found: dict[str, str | None] = {}
    for name, (subject, partner) in _FUSIONS.items():
        if not (places := {node for node in nodes if re.search(subject, node)}):
            continue
        together, apart = set[str](), set[str]()
        for kernel in listed:
            (together if kernel.has(partner) or re.search(partner, kernel.name) else apart).update(kernel.nodes)
        # A kernel that only moves attention's operands carries its name too.
        made = len(places & (together if partner == "mha" else together - apart))
        found[name] = None if made == len(places) else f"TensorRT's log shows it at {made} of {len(places)} places"
    return found
