"""The tensors of a model that another tool has quantized, made ready for its module tree."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from trtkit.convert.hf_layout.stored_codes import Codes, restack
from trtkit.convert.importers import OwnQuantization, Quantization, QuantizedTensor, is_zero_bias
from trtkit.convert.importers.parts import keep_codes
from trtkit.convert.module_tree.conversions import NameRules
from trtkit.convert.module_tree.weight_infos import TreeWeightInfo
from trtkit.convert.source_tensors import SourceTensor
from trtkit.convert.tensor_names import KV_SCALES

_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.(gate|down)_proj\.weight")
_NEVER_CODES = ("embedding", "router", "head")  # no backend holds these quantized


def fold_foreign(
    tensors: Mapping[str, SourceTensor], quantization: Quantization | OwnQuantization, network: Any
) -> dict[str, SourceTensor | Codes]:
    """One entry for each quantized matrix, and none for what the tool added that the model has no place for."""
    by_tool = quantization.fold(tensors)
    folded: dict[str, SourceTensor | Codes] = {
        name: tensor for name, tensor in by_tool.items() if not any(fnmatchcase(name, x) for x in KV_SCALES)
    }
    doubtful = (name for name in folded if name.endswith(".bias") or _FIRST_EXPERT.fullmatch(name))
    _, unmatched = NameRules(network, network.state_dict()).group(doubtful)
    for name in unmatched:
        if name.endswith(".bias"):
            if is_zero_bias(by_tool, name):
                del folded[name]
        # The tools store experts singly, also of models that transformers reads only stacked.
        elif (match := _FIRST_EXPERT.fullmatch(name)) and isinstance(folded[name], QuantizedTensor):
            restack(folded, f"{match[1]}.{'gate_up' if match[2] == 'gate' else 'down'}_proj")
    return folded


def kept_codes(
    tensors: Mapping[str, SourceTensor | Codes], infos: Mapping[str, TreeWeightInfo], owner: str
) -> dict[str, Codes]:
    """Those of `infos` that stay quantized, each in its part's format."""
    parts: dict[str, list[str]] = defaultdict(list)
    for name, weight in infos.items():
        if weight.stored.role not in _NEVER_CODES:
            parts[weight.part_name].append(name)
    kept: dict[str, Codes] = {}
    plain: dict[str, list[list[SourceTensor | QuantizedTensor]]] = {}
    for part, names in parts.items():
        members = [tensors[name] for name in names]
        if len(singles := [x for x in members if isinstance(x, SourceTensor | QuantizedTensor)]) == len(members):
            plain[part] = [[tensor] for tensor in singles]
            continue
        stacks = {name: x for name, x in zip(names, members, strict=True) if not isinstance(x, SourceTensor)}
        if len(stacks) == len(members) and len({stack.format for stack in stacks.values()}) == 1:
            kept |= stacks
    own = {name: x for name in infos if isinstance(x := tensors[name], QuantizedTensor)}
    by_file_name = keep_codes(plain, {x.name for name, x in own.items() if infos[name].row_parallel}, owner)
    return kept | {name: by_file_name[x.name] for name, x in own.items() if x.name in by_file_name}
