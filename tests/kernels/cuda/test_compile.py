import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import trtkit.kernels.cuda
from support.gpu import INTERPRETED

# The most shared memory that one program may use.
CARDS = {"A100": (80, 163 * 1024), "RTX 3090": (86, 99 * 1024), "H100": (90, 227 * 1024)}


@pytest.mark.skipif(not INTERPRETED, reason="with a GPU, the other tests compile for it")
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_and_fits_at_real_shapes(card):
    sm, shared_bytes = CARDS[card]
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(sm), str(shared_bytes)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    kernels = json.loads(result.stdout)
    source = "".join(path.read_text() for path in Path(trtkit.kernels.cuda.__file__).parent.glob("*.py"))
    assert {name for name, _, _ in kernels} == set(re.findall(r"\blaunch\(\s*(_\w+)", source))
    assert [kernel for kernel in kernels if kernel[1] > shared_bytes or not kernel[2]] == []
