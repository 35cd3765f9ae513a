"""Compiling for other processors, and the cache of machine code. Each needs a process of its own."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trtkit
from support.cpu_steps import decoder_for
from support.specs import BASE, random_weights
from trtkit.kernels.cpu.jit.target import host

LOAD = """
import sys
from trtkit.kernels.cpu.jit import loader, routines
loader.load([routines.Microkernel("float32")])
print("numba" in sys.modules)
"""
STEP = """
import sys
from support.cpu_steps import decoder_for, run_sequences
from support.specs import BASE, random_weights
run_sequences(decoder_for(BASE, random_weights(BASE)), [[1, 2, 3]], [2])
print("numba" in sys.modules)
"""


def python(*arguments, **environment):
    result = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def compiles(cache, **environment):
    return python("-c", LOAD, NUMBA_CACHE_DIR=str(cache), **environment).stdout.strip() == "True"


@pytest.mark.parametrize(("cpu", "features"), [("generic", ""), ("haswell", "+avx2,+fma,+f16c")])
def test_lesser_processors(cpu, features):
    if features and not host().has("avx2"):
        pytest.skip(f"{platform.machine()} without AVX2")
    chosen = "matches_plain_ops or odd_sizes or neither_batch or overflow or outliers"
    suite = str(Path(__file__).with_name("test_decoder.py"))
    python("-m", "pytest", "-q", suite, "-k", chosen, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)


def test_code_is_compiled_again_only_if_it_is_damaged_or_stale(tmp_path):
    cache = tmp_path / "cache"
    assert compiles(cache)
    assert not compiles(cache)

    (stored,) = cache.glob("kernels/*/*")
    stored.write_bytes(stored.read_bytes()[:-9])
    assert compiles(cache)
    assert compiles(cache, NUMBA_CPU_NAME="generic")

    copy = shutil.copytree(Path(trtkit.__file__).parent, tmp_path / "install/trtkit")
    assert not compiles(cache, PYTHONPATH=str(copy.parent))
    with (copy / "kernels/cpu/jit/emit.py").open("a") as source:
        source.write("\n")
    assert compiles(cache, PYTHONPATH=str(copy.parent))


SHARED = """
import sys
from trtkit.kernels.cpu.jit import compile_pool, compiler, loader, routines
compile_pool.default_threads, compile_pool._LEAST_SHARE = lambda: 2, 1
sys.executable = sys.argv[1]
own, compile_routine = [], compiler.compile_routine
compiler.compile_routine = lambda routine: own.append(routine) or compile_routine(routine)
wanted = [routines.Microkernel(dtype) for dtype in ("float32", "int8")]
loader.load(wanted)
assert all(map(loader.address_of, wanted))
print(len(own))
"""


@pytest.mark.parametrize(("program", "own"), [(sys.executable, "1"), ("false", "2"), ("no-such-program", "2")])
def test_another_process_shares_the_compiling_if_it_can(tmp_path, program, own):
    assert python("-c", SHARED, program, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip() == own


def test_a_warm_start_does_not_import_numba():
    decoder_for(BASE, random_weights(BASE))
    assert python("-c", STEP, PYTHONPATH=os.pathsep.join(sys.path)).stdout.strip() == "False"


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write" in python("-c", LOAD, NUMBA_CACHE_DIR=str(tmp_path / "file")).stderr
