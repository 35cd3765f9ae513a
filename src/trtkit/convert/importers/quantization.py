"""What every tool's importer does, and the checked reading of its config."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cache
from typing import ClassVar

from trtkit.convert.importers.module_tensors import INT8, UINT8, ModuleTensors
from trtkit.convert.importers.patterns import Patterns
from trtkit.convert.importers.quantized_tensor import AnyTensor, QuantizedTensor
from trtkit.convert.source_tensors import SourceTensor
from trtkit.errors import TrtkitError
from trtkit.model.families.config import Config
from trtkit.model.formats import FLOAT8, WeightFormat
from trtkit.progress import note

WHOLE_ROW = 2**31  # as a group size: the whole row, however long it is
MAX_GROUP_SIZE = 4096  # of any other group, or side of a block: scales are repeated over all of one
# One command opens a model several times.
note_once = cache(note)


class Quantization(ABC):
    """A source's quantization config. Making one refuses whatever in it is not understood."""

    # The endings of tensors that only a quantized module has. One that ends another must come after it.
    markers: ClassVar[tuple[str, ...]]

    def __init__(self, config: Config, title: str) -> None:
        self.title, self._owner = title, config.owner
        self.may_be_stale = False  # whether the config may stand beside weights that are all floats
        self._excluded = Patterns(self._owner)
        self._named: Collection[str] = ()  # modules that the config quantizes by their own names
        self._unsimulated: dict[str, None] = {}

    def __str__(self) -> str:
        return self.title

    def fold(self, tensors: Mapping[str, SourceTensor]) -> dict[str, AnyTensor]:
        """Makes one tensor of each quantized module's, by the names in the files. It reads and checks every scale."""
        rest, folded = dict(tensors), []
        for name in dict.fromkeys(filter(None, map(self._module_of, tensors.values()))):
            module = ModuleTensors(rest, name, self._owner, self.title)
            if self._excluded.match(name):
                raise module.contradiction(" is quantized, and the config leaves it out")
            folded.append(self._fold(module))
            if twin := rest.get(folded[-1].name):
                raise module.contradiction(f" is there twice, as {folded[-1].stored[0].name} and {twin.name}")
        if floats := [name for name in self._named if f"{name}.weight" in rest]:
            raise ModuleTensors(rest, floats[0], self._owner, self.title).contradiction(" is not quantized")
        if not (folded or self.may_be_stale):
            raise TrtkitError(
                f"The config of {self._owner} says that it is already quantized ({self}), and none of its tensors is. "
                "If its weights were dequantized, delete quantization_config from config.json."
            )
        if self._unsimulated:
            note_once(
                f"{self._owner} also quantizes {' and '.join(self._unsimulated)}. trtkit runs, measures and exports "
                "it without that rounding, so expect a little more error in a runtime that applies it."
            )
        return {**rest, **{tensor.name: tensor for tensor in folded}}

    @abstractmethod
    def _fold(self, module: ModuleTensors) -> QuantizedTensor: ...

    def _module_of(self, tensor: SourceTensor) -> str | None:
        name = tensor.name
        if name.endswith(self.markers):
            return name.removesuffix(next(marker for marker in self.markers if name.endswith(marker)))
        holds_codes = name.endswith(".weight") and tensor.info.dtype in (FLOAT8, INT8, UINT8)
        return name.removesuffix(".weight") if holds_codes else None

    def _leave_out(self, what: str) -> None:
        self._unsimulated[what] = None


def refuse_unread(config: Config, harmless: Collection[str]) -> None:
    """A setting that is not known may change the arithmetic, unless it is empty."""
    for key, value in config.fields.items():
        if key not in config.read and key not in harmless and value not in (None, {}, []):
            raise config.error(f"its quantization sets {key}, which is not supported")


def strings(config: Config, key: str) -> list[str]:
    names = config.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise config.error(f"{key} must be a list of names")
    return names


def block_format(config: Config, key: str) -> WeightFormat:
    sizes = config.numbers(key, 2)
    if not all(size.is_integer() and size <= MAX_GROUP_SIZE for size in sizes):
        raise config.error(f"{key} must be two whole numbers of at most {MAX_GROUP_SIZE}")
    return WeightFormat("fp8", group_rows=int(sizes[0]), group_size=int(sizes[1]))


def integer_format(config: Config, key: str, group_size: int, *, symmetric: bool) -> WeightFormat:
    """`key` is that of the number of bits."""
    if (bits := config.count(key)) not in (4, 8):
        raise config.error(f"{key} is {bits}, and only integers of 4 and 8 bits are supported")
    return WeightFormat("int4" if bits == 4 else "int8", group_size=group_size, has_zero_points=not symmetric)
