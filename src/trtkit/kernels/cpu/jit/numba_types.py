"""Teaches numba the types of `language`, pointers and vectors, and their operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numba.extending
from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import ADDRESS, F32, I32, I64, ITEMS
from trtkit.kernels.cpu.jit.language import LANES

# Only some releases of numba carry type annotations.
_numba: Any = numba
njit, types, extending = _numba.njit, _numba.types, _numba.extending
models, register_model = extending.models, extending.register_model

FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class Intrinsics(dict[Callable[..., Any], Any]):
    """numba's intrinsic for each declaration of `language`."""

    def defines(self, declaration: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
        """For a function from a typing context and the arguments' types to a signature and what generates the code."""

        def register(definition: Callable[..., Any]) -> None:
            self[declaration] = extending.intrinsic(definition)

        return register


class PointerType(types.Type):  # type: ignore[misc, name-defined]
    def __init__(self, dtype: str) -> None:
        super().__init__(f"pointer_{dtype}")
        self.item_name, self.item = dtype, ITEMS[dtype]
        self.scalar = types.int64 if dtype in ("int32", "int64") else types.float32


class VectorType(types.Type):  # type: ignore[misc, name-defined]
    pass


VECTOR = VectorType("vector")
register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, ADDRESS))
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _define(name: Any, result: Any, *accepted: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives an operator a meaning. `result` is a type, or a function from the first operand's type to one."""

    def register(generate: Callable[..., Any]) -> Callable[..., Any]:
        def typer(*kinds: Any) -> Any:
            if len(kinds) == len(accepted) and all(map(isinstance, kinds, accepted)):
                return result if isinstance(result, types.Type) else result(kinds[0])
            return None

        typers = {1: lambda a: typer(a), 2: lambda a, b: typer(a, b), 3: lambda a, b, c: typer(a, b, c)}
        extending.type_callable(name)(lambda context: typers[len(accepted)])
        extending.lower_builtin(name, *accepted)(generate)
        return generate

    return register


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return (
        value if kind == VECTOR else emit.broadcast(builder, context.cast(builder, value, kind, types.float32), LANES)
    )


def on_vectors(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Code for a function of vectors, where a number stands for a vector full of it."""
    return lambda context, builder, signature, values: generate(
        builder, *(_as_vector(context, builder, *pair) for pair in zip(values, signature.args, strict=True))
    )


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    for _operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        for _operator in _name, f"i{_name}":
            _define(getattr(operator, _operator), VECTOR, *_operands)(on_vectors(getattr(ir.IRBuilder, _instruction)))


@_define(operator.add, lambda pointer: pointer, PointerType, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return emit.offset(builder, values[0], signature.args[0].item, index)


@_define(bool, types.boolean, PointerType)
def _is_given(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


@_define(operator.getitem, lambda pointer: pointer.scalar, PointerType, types.Integer)
def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = signature.args[0]
    value = emit.read(builder, _advance(context, builder, signature, values), pointer.item)
    return (
        builder.sext(value, I64)
        if pointer.scalar == types.int64
        else emit.to_float32(builder, value, pointer.item_name)
    )


@_define(operator.setitem, types.none, PointerType, types.Integer, types.Number)
def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = context.cast(builder, values[2], signature.args[2], getattr(types, signature.args[0].item_name))
    emit.write(builder, _advance(context, builder, signature, values), value)
    return context.get_dummy_value()


def plain(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Code for a function that takes its arguments as they are."""
    return lambda context, builder, signature, values: generate(builder, *values)
