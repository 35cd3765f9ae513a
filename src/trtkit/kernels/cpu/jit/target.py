"""The processor that kernels are compiled for."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class HostCpu:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """How many float32 values a register holds."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction multiplies and adds pairs of 16-bit integers, at twice the rate of float32."""
        return self.has("avx2")

    @property
    def has_vnni(self) -> bool:
        """Whether one instruction adds products of bytes to 32-bit sums, in a whole register."""
        return self.has("avx512vnni" if self.lanes == 16 else "avxvnni")

    @property
    def gains_from_winograd(self) -> bool:
        """Whether vector adders stand idle beside the multipliers, so that it pays to multiply less and add more."""
        return (self.cpu, self.lanes) in (("znver2", 8), ("znver5", 16))

    @property
    def gains_from_streams(self) -> bool:
        """Whether a core reads memory faster from several places in turn. Zen 5 loses a third by it."""
        return self.cpu == "znver2"

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=3, reloc="static" if self.is_x86 else "default", jit=True
        )


@cache
def host() -> HostCpu:
    """This machine, or the lesser one that numba's own environment variables name."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = ""
    if cpu != "generic":
        with suppress(RuntimeError):  # LLVM cannot list the features of every processor
            features = llvm.get_host_cpu_features().flatten()
    return HostCpu(llvm.get_process_triple(), cpu, os.environ.get("NUMBA_CPU_FEATURES", features))
