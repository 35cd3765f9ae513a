# TRANSITIONAL: begin
from typing import Any

from trtkit.kernels.cpu.jit import language


def __getattr__(name: str) -> Any:
    return getattr(language, name)


# TRANSITIONAL: end
