"""A step as a flat list of kernel calls, which is recorded once and then replayed, much as a CUDA graph is."""

from __future__ import annotations

import ctypes
import inspect
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, Concatenate, NamedTuple, ParamSpec

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.jit import loader
from trtkit.kernels.cpu.jit.routines import Routine, SpecializedKernel
from trtkit.kernels.cpu.memory import reserve

MAX_COUNTERS = 2**14  # a model takes about ten for each kind of layer

_Arguments = ParamSpec("_Arguments")
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class LateArray:
    """Stands for a float32 array that is another one in each step, as the logits are."""

    def __init__(self) -> None:
        self.places: list[tuple[NDArray[np.int64], int]] = []  # in the words of the calls that take it

    def point_to(self, array: NDArray[np.float32]) -> None:
        """`array` is contiguous, and the caller keeps it alive while the kernels run."""
        for words, index in self.places:
            words[index] = array.ctypes.data


class KernelCall:
    """A kernel with its arguments, which it keeps alive. As in `functools.partial`, but for the first two parameters:
    the task's number and the thread's. The machine code reads each argument from one of the 64-bit `words`.
    """

    def __init__(
        self,
        function: Callable[Concatenate[int, int, _Arguments], None],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> None:
        by_keyword = _parameters(function)[len(args) :]
        if kwargs.keys() != set(by_keyword):
            raise TypeError(f"{function.__name__} takes {list(by_keyword)}, not {list(kwargs)}")
        given = [*args, *(kwargs[name] for name in by_keyword)]
        self.values = list(_leaves(given))
        self.words = np.zeros(len(self.values), np.int64)
        self.kernel = SpecializedKernel.taking(function, (None if isinstance(x, LateArray) else x for x in given))
        for index, value in enumerate(self.values):
            if type(value) is LateArray:
                value.places.append((self.words, index))
                self.values[index] = None

    def load(self) -> None:
        """For a call that is made by itself, outside a program."""
        load_calls([self])

    def __call__(self, task: int, thread: int) -> None:
        _Entry(loader.address_of(self.kernel))(self.words.ctypes.data, task, thread)


class Launch(NamedTuple):
    """A call's tasks are independent. There are `times` as many as a counter holds when the launch begins."""

    call: KernelCall
    counter: int  # its index in `Program.counts`
    times: int


class Program:
    """Launches, of which each ends before the next begins."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.counts = reserve(MAX_COUNTERS, np.int64)
        self._unused = iter(self.counts.reshape(-1, 1))
        self.once = self.counter()  # always 1
        self.at_start = self.counter()  # 1 in the first step, and then 0
        self.once[0] = self.at_start[0] = 1

    def counter(self) -> NDArray[np.int64]:
        """One integer, which Python sets before a step, or an earlier kernel during it."""
        counter: NDArray[np.int64] = next(self._unused)
        return counter

    def add(self, call: KernelCall, counter: NDArray[np.int64], times: int = 1) -> None:
        index = (counter.ctypes.data - self.counts.ctypes.data) // counter.itemsize
        self.launches.append(Launch(call, index, times))


def load_calls(calls: list[KernelCall]) -> None:
    """Finds or compiles their machine code, and writes their words."""
    passed = [value for call in calls for value in call.values if isinstance(value, Routine)]
    loader.load([*(call.kernel for call in calls), *passed])
    for call in calls:
        call.words[:] = [_as_word(value) for value in call.values]


@cache
def _parameters(function: Callable[..., None]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)[2:]


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _leaves(value)
        else:
            yield value


def _as_word(value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, np.ndarray):
        return value.ctypes.data if value.size else 0
    if isinstance(value, float):
        return int.from_bytes(struct.pack("<f", value), "little")
    return loader.address_of(value) if isinstance(value, Routine) else int(value or 0)
