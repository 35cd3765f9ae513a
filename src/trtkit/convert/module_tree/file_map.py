"""Matches the tensors of a model's files to its parameters, from their names and shapes alone."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from trtkit.convert.module_tree.conversions import Conversion, NameRules
from trtkit.convert.module_tree.outline import Outline
from trtkit.convert.module_tree.roles import TOWER
from trtkit.convert.module_tree.stored import StoredRole, StoredWeight
from trtkit.convert.tensor_names import LEFTOVERS, known_cause, plain_name
from trtkit.errors import TrtkitError

Shape = tuple[int, ...]
# Causal masks, which older releases of transformers saved with the weights.
_OLD_MASKS = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$")
_DRAFT = re.compile(r"(^|[._])(mtp|nextn|medusa)[._]")
_DRAFT_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def is_debris(name: str) -> bool:
    """Whether a tensor that has no place in the model is of use to no runtime either."""
    return bool(_OLD_MASKS.search(name)) or any(fnmatchcase(plain_name(name), pattern) for pattern in LEFTOVERS)


class FileMap:
    """Refuses files in which a tensor of the text decoder is missing, misshapen or unknown."""

    def __init__(
        self, network: Any, outline: Outline, shapes: Mapping[str, Shape], owner: str, upright: Container[str] = ()
    ) -> None:
        """The shapes of `upright` tensors are [..., out, in], whichever way the model's floats are stored."""
        shapes = dict(shapes)
        self._network, self._outline, self._shapes, self._owner = network, outline, shapes, owner
        self._expected = network.state_dict(keep_vars=True)
        self._rules = NameRules(network, self._expected)
        self._layer_indices = {path: index for index, path in enumerate(outline.layers)}
        self._buffers = {name for name, _ in network.named_buffers(remove_duplicate=False)}
        # For each parameter or stored buffer, what makes it, and the name that it has among the results.
        self.origins: dict[str, tuple[Conversion, str]] = {}
        self.weights: dict[str, StoredWeight] = {}

        conversions, unmatched = self._rules.group(shapes)
        if cause := known_cause([name for name, target in unmatched.items() if not self._in_tower(target)]):
            raise TrtkitError(f"{owner} has the tensor {cause[0]}: {cause[1]}.")
        for conversion in conversions:
            if outline.in_tower(conversion.target):
                # Still loadable, as a few models put text through a part of a tower.
                self.origins[conversion.target] = conversion, conversion.target
                self.weights |= {name: StoredWeight(name, shapes[name], "tower") for name in conversion.names}
            else:
                shapes |= {x: self._as_floats(conversion, shapes[x]) for x in conversion.names if x in upright}
                made = self._checked(conversion)
                self.origins |= {name: (conversion, name) for name in made}
                self.weights |= {weight.name: weight for weight in self._described(conversion, made)}
        self._tie()
        self._refuse_missing()
        self.weights |= {
            name: StoredWeight(name, shapes[name], self._spare_role(name, x)) for name, x in unmatched.items()
        }

    def _as_floats(self, conversion: Conversion, shape: Shape) -> Shape:
        matrix = self._outline.matrices.get(conversion.target)
        is_flipped = matrix and matrix.transposed != conversion.transposes(shape, matrix.shape)
        return (*shape[:-2], shape[-1], shape[-2]) if is_flipped else shape

    def _checked(self, conversion: Conversion) -> list[str]:
        """The parameters that it makes, which is found by running it on the meta device."""
        names = conversion.names
        if conversion.rule is None and len(names) > 1:
            raise TrtkitError(
                f"{self._owner} holds one tensor twice, as {names[0]} and {names[1]}. "
                "Save the model to an empty folder."
            )
        for alike in conversion.sources.values():
            self._refuse_gaps(conversion, alike)
        try:
            made = conversion.apply(self._network, lambda name: torch.empty(self._shapes[name], device="meta"))
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            raise self._misshapen(conversion, conversion.target) from error
        for name, tensor in made.items():
            if name not in self._expected or tensor.shape != self._expected[name].shape:
                raise self._misshapen(conversion, name if name in self._expected else conversion.target)
        return list(made)

    def _refuse_gaps(self, conversion: Conversion, names: list[str]) -> None:
        """transformers stacks experts in order, whatever their numbers are."""
        if len(names) > 1:
            numbers = zip(*(re.findall("[0-9]+", name) for name in names), strict=False)
            if not any(list(map(int, column)) == list(range(len(names))) for column in numbers):
                raise self._misshapen(conversion, conversion.target)

    def _misshapen(self, conversion: Conversion, target: str) -> TrtkitError:
        names, wanted = conversion.names, list(self._expected[target].shape)
        if len(names) == 1 and conversion.rule is None:
            problem = f"{names[0]} has shape {list(self._shapes[names[0]])}, and the config calls for {wanted}"
        else:
            released = self._rules.released_names([target])
            absent = [name for name in released if name not in self._shapes]
            if 0 < len(absent) < len(released):
                return self._missing(absent)
            by_shape = {self._shapes[name]: name for name in reversed(names)}
            found = ", ".join(f"{name} {list(shape)}" for shape, name in reversed(by_shape.items()))
            problem = f"{len(names)} tensors, among them {found}, do not make the {wanted} that the config calls for"
        return TrtkitError(f"In {self._owner}, {problem}. Its config and weights may be of different models.")

    def _described(self, conversion: Conversion, made: list[str]) -> Iterator[StoredWeight]:
        for names in conversion.sources.values():
            for index, name in enumerate(names):
                shape, targets, expert = self._shapes[name], tuple(made), None
                if not (matrix := self._outline.matrices.get(made[0])):
                    yield StoredWeight(name, shape, "vector", targets, self._layer_of(made[0]))
                    continue
                if len(shape) == 2 and len(matrix.shape) == 3 and len(names) == len(made) * matrix.shape[0]:
                    stack, expert = divmod(index, matrix.shape[0])
                    targets, matrix = (made[stack],), self._outline.matrices[made[stack]]
                roles = {self._outline.matrices[target].role for target in targets}
                is_understood = len(roles) == 1 and (len(shape) == len(matrix.shape) or expert is not None)
                is_understood &= conversion.only_rearranges or matrix.layer is None
                yield StoredWeight(
                    name,
                    shape,
                    matrix.role if is_understood else "other",
                    targets,
                    matrix.layer,
                    transposed=matrix.transposed != conversion.transposes(shape, matrix.shape),
                    expert=expert,
                    input_group=matrix.input_group if expert is None else f"{matrix.input_group}.{expert}",
                    part=matrix.part,
                )

    def _layer_of(self, name: str) -> int | None:
        while name and name not in self._layer_indices:
            name = name.rpartition(".")[0]
        return self._layer_indices.get(name)

    def _tie(self) -> None:
        """Any one of a set of tied parameters stands for those that the files lack."""
        present = {id(self._expected[name]): origin for name, origin in reversed(self.origins.items())}
        for name, tensor in self._expected.items():
            if name not in self.origins and id(tensor) in present:
                self.origins[name] = conversion, _ = present[id(tensor)]
                for weight in map(self.weights.__getitem__, conversion.names):
                    # A head that is stored for both is also looked up by row, as an embedding is.
                    role = "embedding" if name == self._outline.embedding else weight.role
                    if weight.parameters:
                        self.weights[weight.name] = replace(weight, role=role, parameters=(*weight.parameters, name))

    def _refuse_missing(self) -> None:
        missing = [name for name in self._expected if name not in self.origins and not self._outline.in_tower(name)]
        if missing:
            released = self._rules.released_names(missing)
            raise self._missing([name for name in released if name not in self._shapes] or missing)

    def _missing(self, names: list[str]) -> TrtkitError:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        return TrtkitError(
            f"{self._owner} lacks the tensor {names[0]}{more}, which a {self._outline.architecture} with its config "
            "has. Download or save it again."
        )

    def _in_tower(self, name: str) -> bool:
        is_named_so = any(TOWER.fullmatch(step) for step in name.split(".")[:-1])
        return self._outline.in_tower(name) or (is_named_so and self._layer_of(name) is None)

    def _spare_role(self, name: str, target: str) -> StoredRole:
        """Of a tensor that the model has no place for."""
        if _DRAFT.search(name) or self._in_draft_layer(target):
            return "draft"
        if self._in_tower(target):
            return "tower"
        ignored = self._network._keys_to_ignore_on_load_unexpected or ()
        if target in self._buffers or is_debris(name) or any(re.search(pattern, target) for pattern in ignored):
            return "leftover"
        raise TrtkitError(
            f"{self._owner} has the tensor {name}, for which a {self._outline.architecture} with its config has no "
            "place. Its config and weights may be of different models."
        )

    def _in_draft_layer(self, name: str) -> bool:
        """Multi-token prediction is often stored as further layers."""
        text = self._network.config.get_text_config(decoder=True)
        drafts = max(getattr(text, key, None) or 0 for key in _DRAFT_LAYER_COUNTS)
        stack, _, last = self._outline.layers[-1].rpartition(".")
        return name.startswith(tuple(f"{stack}.{int(last) + 1 + index}." for index in range(drafts)))
