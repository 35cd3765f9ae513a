"""How Python calls a kernel, which rests on a calling convention that numba keeps private."""

from typing import Any, NamedTuple

import numpy as np
import pytest

from trtkit.kernels.cpu.jit import compiler
from trtkit.kernels.cpu.jit.language import kernel
from trtkit.kernels.cpu.jit.program import KernelCall, LateArray


class Inner(NamedTuple):
    ratio: float
    counts: Any


class Outer(NamedTuple):
    number: int
    inner: Inner
    absent: Any


@kernel
def echo(task, thread, target, outer, flag, last):
    target[0], target[1], target[2] = task, thread, outer.number
    target[3], target[4] = outer.inner.ratio, outer.inner.counts[1]
    target[5], target[6], target[7] = 1.0 if outer.absent else 0.0, flag, last


@pytest.fixture(autouse=True)
def never_cached(tmp_path, monkeypatch):
    """The cache on disk knows nothing of this file or of numba's version."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))


def echo_call(target):
    return KernelCall(echo, last=-2.5, flag=True, target=target, outer=Outer(-7, Inner(0.25, np.int32([8, 9])), None))


def test_numba_takes_a_result_and_an_error_and_then_the_fields_of_the_arguments():
    routine = echo_call(None).kernel
    module = compiler.kernel_module(routine)
    module.verify()
    (compiled,) = compiler.dispatcher_of(echo).overloads.values()
    function = module.get_function(compiled.fndesc.mangled_name)
    assert not function.is_declaration
    kinds = ["ptr" if argument.type.is_pointer else str(argument.type) for argument in function.arguments]
    assert kinds == ["ptr", "ptr", "i64", "i64", "ptr", "i64", "float", "ptr", "ptr", "i64", "float"]


def test_each_argument_arrives_in_its_own_parameter():
    target = LateArray()
    call = echo_call(target)
    call.load()
    first, second = np.zeros((2, 8), np.float32)
    for task, array in enumerate([first, second], 3):
        target.point_to(array)
        call(task, 5)
    assert first.tolist() == [3, 5, -7, 0.25, 9, 0, 1, -2.5]
    assert second.tolist() == [4, *first[1:]]


def test_arguments_that_a_kernel_does_not_take_are_refused():
    with pytest.raises(TypeError, match="echo takes"):
        KernelCall(echo, target=None, outer=None, flag=True, lost=1.0)
