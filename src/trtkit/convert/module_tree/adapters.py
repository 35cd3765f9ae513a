"""Finds the tensors that PEFT adapters change. Adapters name modules as transformers holds them in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from trtkit.convert.lora import Adapter, Update, combined
from trtkit.convert.source_tensors import SourceTensor, equal
from trtkit.convert.tensor_names import plain_name
from trtkit.errors import TrtkitError

if TYPE_CHECKING:
    from trtkit.convert.module_tree.model import TreeModel

_REMEDY = "Merge it with PEFT's merge_and_unload(), and convert the result."


def adapter_changes(
    model: TreeModel, adapters: Sequence[Adapter]
) -> tuple[Mapping[str, list[Update]], Mapping[str, SourceTensor]]:
    """The updates, and the tensors that are replaced whole, by their names in the model's files."""
    by_module, by_key = combined(adapters)
    names = {plain_name(parameter): name for name in model.infos for parameter in model.same_as(name)}
    names = {plain_name(name): name for name in model.infos if model.same_as(name)} | names

    def target(key: str, source: SourceTensor, *, may_be_tied: bool = False) -> str:
        if (name := names.get(key)) is None:
            raise TrtkitError(
                f"The adapter's {source.name} matches no tensor of the text decoder of {model.name} one to one. "
                f"Give the base model that it was trained on. {_REMEDY}"
            )
        if len(model.same_as(name)) > 1 and not may_be_tied:
            raise TrtkitError(f"The adapter's {source.name} changes {name}, which several modules share. {_REMEDY}")
        return name

    updates, replacements = {}, {}
    for module, of_module in by_module.items():
        name = target(f"{module}.weight", of_module[0].left)
        for update in of_module:
            update.check(model.infos[name].shape)
        updates[name] = of_module
    for key, tensor in by_key.items():
        own = model.tensors[target(key, tensor, may_be_tied=True)]
        if isinstance(own, SourceTensor) and equal(own, tensor):  # PEFT also saves embeddings that it did not train
            continue
        name = target(key, tensor)
        if tensor.info.shape != (shape := model.weights[name].shape):
            raise TrtkitError(
                f"The adapter's {tensor.name} has shape {list(tensor.info.shape)}, and that of {model.name} has "
                f"{list(shape)}. Give the base model that the adapter was trained on."
            )
        replacements[name] = tensor
    return updates, replacements
