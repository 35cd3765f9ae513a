"""Launching kernels so that each one's start overlaps the end of the one before (programmatic dependent launch).

From Hopper on, a kernel may start while its predecessor runs. It can read weights at once, but must call
`await_inputs` before it touches any memory that another kernel of the step writes or reads.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from trtkit.machine import OLDEST_FP8_SM

FIRST_OVERLAPPING_SM = tl.constexpr(90)
INTERPRETER_SM = tl.constexpr(0)

_only_compiling = ContextVar("only_compiling", default=False)


@dataclass(frozen=True)
class Card:
    sm: int  # compute capability, as in 90
    processors: int
    shared_bytes: int  # the most that one program may use

    @property
    def has_large_shared_memory(self) -> bool:
        """Data-centre cards have over 160 KiB of shared memory, and the others 99."""
        return self.shared_bytes > 1 << 17

    @property
    def has_float8(self) -> bool:
        """FP8 tensor cores, which the interpreter imitates."""
        return self.sm >= OLDEST_FP8_SM or self.sm == INTERPRETER_SM.value

    @property
    def has_tma(self) -> bool:
        """Hopper's engine that copies whole tiles, which the interpreter imitates too."""
        return self.sm in (90, INTERPRETER_SM.value)


@cache
def card() -> Card:
    if triton.knobs.runtime.interpret:
        return Card(INTERPRETER_SM.value, processors=8, shared_bytes=1 << 20)
    properties: Any = torch.cuda.get_device_properties()
    return Card(
        10 * properties.major + properties.minor,
        properties.multi_processor_count,
        properties.shared_memory_per_block_optin,
    )


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    sm = card().sm
    options |= {"SM": sm, "launch_pdl": sm >= FIRST_OVERLAPPING_SM.value, "enable_fp_fusion": True}
    kernel.run(*args, grid=grid, warmup=_only_compiling.get(), **options)


@contextmanager
def only_compiling() -> Iterator[None]:
    """Kernels that are launched within it do not run. They compile side by side, and are ready when it ends."""
    with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
        before = _only_compiling.set(True)
        try:
            yield
        finally:
            _only_compiling.reset(before)


def padded(size: int, least: int = 1) -> int:
    """The power of two that holds `size` values, as each axis of a Triton tensor must be."""
    return max(1 << (size - 1).bit_length(), least)


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


@triton.jit
def await_inputs(SM: tl.constexpr) -> None:
    if SM >= FIRST_OVERLAPPING_SM:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def idle(SM: tl.constexpr) -> None:
    """For a program that has no work. The first still waits: a kernel that never did could end before its predecessor,
    and the next kernel would then read that one's results too early.
    """
    if tl.program_id(0) == 0:
        await_inputs(SM)


@triton.jit
def prefetch_rows(
    first: tl.tensor, rows: tl.tensor, ROW_BYTES: tl.constexpr, BYTES: tl.constexpr, SM: tl.constexpr
) -> None:
    """Asks the L2 cache for the first `BYTES` of each row, a thread to a row, and does not wait.

    They are read once, so they are the first to be evicted again.
    """
    if SM >= FIRST_OVERLAPPING_SM and BYTES > 0 and ROW_BYTES % 16 == 0:
        tl.inline_asm_elementwise(
            """{
            .reg .b32 row; .reg .b64 address, policy; .reg .pred wanted;
            createpolicy.fractional.L2::evict_first.b64 policy;
            mov.u32 row, %tid.x;
            setp.lt.s32 wanted, row, $2;
            mad.wide.u32 address, row, $3, $1;
            @wanted cp.async.bulk.prefetch.L2.global.L2::cache_hint [address], $4, policy;
            mov.u32 $0, 0;
            }""",
            "=r,l,r,r,r",
            [first.to(tl.int64), rows, ROW_BYTES, BYTES],
            tl.int32,
            is_pure=False,
            pack=1,
        )
