"""Reads the compiled kernels, for cards that are not there. `.ci/run` repeats the H100's under older Tritons."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

import trtkit.kernels.cuda
from support.gpu import INTERPRETED, triton
from support.sass import early_writes

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="with a GPU, the other tests compile for it")

# The most shared memory that one program may use.
CARDS = {"A100": (80, 163 * 1024), "RTX 4090": (89, 99 * 1024), "H100": (90, 227 * 1024)}


def compiled(job, card):
    script = Path(__file__).with_name("compile_kernels.py")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(script.parents[2])]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    command = [sys.executable, script, job, *map(str, CARDS[card])]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_at_real_shapes(card):
    sm, shared_bytes = CARDS[card]
    kernels = compiled("real_shapes", card)
    source = "".join(path.read_text() for path in Path(trtkit.kernels.cuda.__file__).parent.rglob("*.py"))
    launched = set(re.findall(r"\blaunch\(\s*(_\w+)", source)) - (set() if sm >= 89 else {"_quantize_inputs"})
    assert {kernel["name"] for kernel in kernels} == launched
    assert [kernel for kernel in kernels if kernel["shared"] > shared_bytes or kernel["early_writes"]] == []
    assert {kernel["quant"] for kernel in kernels if kernel["fp8_mma"]} == ({"fp8-w8a8"} if sm >= 89 else set())
    llama = [kernel for kernel in kernels if kernel["quant"] in ("int8", "int4", "nvfp4-w4a4")]
    assert all(kernel["copies_in_flight"] for kernel in llama if kernel["name"] == "_gemm")
    assert any(kernel["copies_in_flight"] for kernel in llama if kernel["name"] == "_attend")  # the one for prefill
    assert not any(kernel["detours"] for kernel in llama if kernel["name"] == "_gemm" and kernel["quant"] != "int8")


@pytest.mark.skipif(Version(triton.__version__) >= Version("3.9"), reason="this Triton waits by itself")
def test_the_race_on_an_h100_is_seen_without_its_cure():
    assert compiled("without_the_wait", "H100")["early_writes"]


@pytest.mark.parametrize(("left_in_flight", "found"), [(0, []), (1, ["LDS.128 R160, [R4]"])])
def test_a_race_is_followed_around_a_loop(left_in_flight, found):
    listing = f"""
.L_x_0:
    /*0010*/ LDS.128 R160, [R4] ;
    /*0020*/ HGMMA.64x16x16.F32.BF16 R24, R163, gdesc[UR8], R24, gsb0 ;
    /*0030*/ ISETP.NE.AND P0, PT, R163, RZ, PT ;
    /*0040*/ WARPGROUP.DEPBAR.LE gsb0, {left_in_flight:#x} ;
    /*0050*/ @P0 BRA `(.L_x_0) ;
    /*0060*/ EXIT ;"""
    assert early_writes(listing) == found


def test_no_step_compiles_a_kernel_after_the_warm_up():
    assert compiled("missed_by_warm_up", "RTX 4090") == []
