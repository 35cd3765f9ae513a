"""Jinja as Hugging Face templates expect it, in a sandbox that also bounds time and memory.

A template comes with the model, but a request chooses how often its loops run and how large its strings grow.
"""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from trtkit.errors import ContextLengthError

MAX_SECONDS = 2  # of the rendering thread's CPU time, so that a busy machine refuses nothing more
MAX_CHARACTERS = 2**25

# Filters and string methods whose result can be far larger than their arguments.
_PADDING = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice")
_GROWING = (*_PADDING, "replace", "join", "format")
_FORMAT_FIELD = re.compile(r"%(?:\(\w*\))?([-+ #.*\d]*)|\{[^{}:]*:?([^}]{0,100})")  # its width and precision
_MAX_INTEGER_BITS = 2**12
_DICT_ATTRIBUTES = frozenset(dir(dict))


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        tree = _ENVIRONMENT.parse(source)
        # The strings and attribute names that the template's code may compare a request's with.
        self.words = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
        self.words |= {node.attr for node in tree.find_all(nodes.Getattr)}
        self.names = {node.name for node in tree.find_all(nodes.Name)}
        self.replacements = list(_replacements(tree))
        self._template = _ENVIRONMENT.from_string(_Metering().visit(tree).set_environment(_ENVIRONMENT))

    def render(self, variables: Mapping[str, Any]) -> str:
        _clock.start()
        return self._template.render(variables)


def _replacements(tree: nodes.Template) -> Iterator[tuple[str, str]]:
    """The old and new text of each `replace` that spells them out."""
    for node in tree.find_all(nodes.Node):
        match node:
            case nodes.Filter(name="replace", args=args) | nodes.Call(node=nodes.Getattr(attr="replace"), args=args):
                match args:
                    case [nodes.Const(value=str(old)), nodes.Const(value=str(new)), *_] if old:
                        yield old, new


class _Clock(threading.local):
    def start(self) -> None:
        self._cpu_deadline = time.thread_time() + MAX_SECONDS
        self._next_reading = time.monotonic() + MAX_SECONDS

    def check(self) -> None:
        # Reading CPU time is a system call, and it cannot run out before as much real time has passed.
        if time.monotonic() > self._next_reading:
            if (left := self._cpu_deadline - time.thread_time()) < 0:
                raise TemplateError(f"it did not finish in {MAX_SECONDS} s. Send fewer messages or tools.")
            self._next_reading = time.monotonic() + left


_clock = _Clock()


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise ContextLengthError(
            f"The chat template makes over {MAX_CHARACTERS:,} characters of this conversation. Shorten it."
        )


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return len(value) + sum(len(item) for item in value if isinstance(item, str))
    return len(value) if isinstance(value, str) else 0


def _bounded(value: Any) -> Any:
    _check_size(_size(value))
    return value


def _concatenated(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        _check_size(size := size + len(piece))
    return "".join(kept)


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Before `subject|name(*arguments)` takes the memory."""
    if name in _PADDING:
        width = max((value if isinstance(value, int) else _size(value) for value in arguments), default=0)
        repeats = {"indent": "\n", "expandtabs": "\t"}.get(name)
        _check_size(width * (str(subject).count(repeats) + 1 if repeats else 1))
    elif name == "replace" and len(arguments) > 1:
        _check_size(str(subject).count(str(arguments[0])) * _size(arguments[1]))
    elif name == "format":
        fields = ["".join(groups) for groups in _FORMAT_FIELD.findall(str(subject))]
        widths = [int(digits) for field in fields for digits in re.findall("[1-9][0-9]{0,18}", field)]
        if any("*" in field or "{" in field for field in fields):  # an argument gives the width
            widths += [abs(value) * len(fields) for value in arguments if isinstance(value, int)]
        _check_size(sum(widths) + len(fields) * max(map(_size, arguments), default=0))
    elif name == "join":
        _check_size(_size(subject) + len(subject) * _size(arguments[0] if arguments else ""))


def _guarded_filter(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(original, "jinja_pass_arg"))  # Jinja puts its own argument before the subject

    @wraps(original)
    def guarded(*arguments: Any, **options: Any) -> Any:
        subject, *rest = arguments[first:]
        subject = list(subject) if name == "join" else subject
        _check_growth(name, subject, [*rest, *options.values()])
        return original(*arguments[:first], subject, *rest, **options)

    return guarded


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """As in transformers, down to the order of the arguments. Jinja's own filter escapes HTML and sorts keys."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        return encoder.encode(value)
    _check_growth("center", "", [indent])
    return _concatenated(encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (declared by the base class)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Metering(NodeTransformer):
    """Makes each pass of a loop and each call of a macro check the clock, and each concatenation its size."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "check_clock"), lineno=node.lineno))
        if isinstance(node, nodes.Add) and isinstance(node.left, nodes.Filter) and node.left.name == "bounded":
            assert node.left.node
            node.left = node.left.node  # one check serves a whole chain of additions
        return _filtered(node, "bounded") if isinstance(node, nodes.Add | nodes.Concat) else node


def _filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))
    concat = staticmethod(_concatenated)

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters |= {name: _guarded_filter(name, self.filters[name]) for name in _GROWING if name in self.filters}
        # A filter that takes the context is never evaluated while compiling.
        self.filters |= {"tojson": _tojson, "bounded": _bounded, "check_clock": pass_context(lambda *_: _clock.check())}
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Some templates read every message again for each message. This spares them the sandbox's slow checks."""
        if type(obj) is dict:
            if attribute == "get":
                return obj.get
            if attribute in obj and attribute not in _DICT_ATTRIBUTES:
                return obj[attribute]
        elif type(obj) is Namespace and attribute[0] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            if isinstance(left, str):
                _check_growth("format", left, right if isinstance(right, tuple) else [right])
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise OverflowError("a number is too large")
        elif isinstance(left, int) or isinstance(right, int):
            _check_size(left * _size(right) if isinstance(left, int) else right * _size(left))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)  # the sandbox wraps str.format
        if type(owner) is dict and function.__name__ == "get":
            return function(*arguments)
        if isinstance(owner, str) and function.__name__ == "join" and arguments:
            arguments = (list(arguments[0]), *arguments[1:])
            _check_growth("join", arguments[0], [owner])
        elif isinstance(owner, str):
            _check_growth(function.__name__, owner, [*arguments, *options.values()])
        return super().call(context, function, *arguments, **options)


_ENVIRONMENT = _Environment()
