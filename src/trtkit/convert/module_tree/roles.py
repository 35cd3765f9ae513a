"""Tells what each matrix of a layer is for, from the classes around it and the names that transformers' models use.

Each rule is an allow-list: a matrix that none recognizes is "other".
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from transformers.pytorch_utils import Conv1D

from trtkit.convert.module_tree.outline import MatrixParameter, MatrixRole

# The name of a module that serves another modality or speculation, though it may lie inside the decoder.
TOWER = re.compile(
    r"(\w+_)?(vision|visual|image|img|audio|speech|protein|perceiver|multi_?modal|mtp|nextn)(_\w+)?"
    r"|embed_tokens_extend|vqmodel|talker|(token|code)2wav"
)

_Sublayer = Literal["ffn", "attention", "recurrent", "other"]

# Matched against a module's class name, in this order.
_SUBLAYER_CLASSES: dict[_Sublayer, re.Pattern[str]] = {
    "other": re.compile(r"CrossAttention$|(?<!Attention)Norm$|Indexer$"),
    "ffn": re.compile(r"(MLP|Mlp|FeedForward|FFN|Mo[eE]|Experts?|GLU)(Block|Layer|Network)?$"),
    "recurrent": re.compile(
        r"(Mixer|MambaLayer|DeltaNet|ShortConv|RecurrentBlock|mLSTMLayer|(Lightning|Delta|RwkvSelf)Attention)$"
    ),
    "attention": re.compile(r"(Attention|Attn|MLA)(Block)?$"),
}

# The projections of each kind of sublayer, by name. Those in one tuple multiply the same input.
_FFN_INPUTS = (
    *("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "c_fc", "fc_in", "dense_h_to_4h"),
    *("input_linear", "proj_up", "proj_up_gate", "Wi", "key"),
)
_FFN_OUTPUTS = (
    *("down_proj", "w2", "fc2", "c_proj", "fc_out", "dense_4h_to_h"),
    *("output_linear", "proj_down", "Wo", "value"),
)
_QKV = (
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "query_key_value", "c_attn", "Wqkv", "Wq", "Wk", "Wv"),
    *("query", "key", "value", "q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
)
_OTHER_ATTENTION = ("o_proj", "out_proj", "dense", "c_proj", "Wo", "q_b_proj", "o_b_proj")
_RECURRENT = (
    *("in_proj", "in_proj_qkvz", "in_proj_qkv", "in_proj_z", "qkv_proj", "q_proj", "k_proj", "v_proj"),
    *("linear_x", "linear_y", "linear_out", "out_proj", "o_proj"),
)
# FFN matrices that no FFN module holds, by their path in the layer: those of OPT, CTRL and GIT.
_LOOSE_FFN = (
    "fc1.weight",
    "fc2.weight",
    "ffn.0.weight",
    "ffn.2.weight",
    "intermediate.dense.weight",
    "output.dense.weight",
)
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)\.")


@dataclass(frozen=True)
class _Site:
    """A matrix, and where it lies in its layer."""

    path: str
    shape: tuple[int, ...]
    module: torch.nn.Module
    sublayer: _Sublayer | None  # the innermost around it
    in_sublayer: str  # the rest of its path

    @property
    def projection(self) -> str:
        return _projection_path(self.path).rpartition(".")[2]

    @property
    def parent(self) -> str:
        return _projection_path(self.path).rpartition(".")[0]


def _projection_path(parameter: str) -> str:
    """Some models wrap each projection's Linear in a module of their own."""
    return parameter.removesuffix(".weight").removesuffix(".linear")


def matrices_of(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.nn.Module, torch.Tensor]]:
    """Each parameter with two axes or more, with its name and the module that holds it."""
    for path, holder in module.named_modules(prefix=prefix, remove_duplicate=False):
        for name, parameter in holder.named_parameters(path, recurse=False, remove_duplicate=False):
            if parameter.ndim > 1 and not name.endswith("bias"):
                yield name, holder, parameter


def layer_matrices(layer: torch.nn.Module, path: str, index: int, hidden_size: int) -> Iterator[MatrixParameter]:
    sites = [_site(layer, name, module, tuple(x.shape)) for name, module, x in matrices_of(layer, "")]
    stacks = [site for site in sites if len(site.shape) == 3 and site.sublayer == "ffn"]
    has_experts = bool(stacks) or any("experts." in site.path for site in sites)
    leaders: dict[str, str] = {}
    for site in sites:
        name, role = f"{path}.{site.path}", _role(site, has_experts)
        transposed = _stacks_transposed(site, stacks, hidden_size) if len(site.shape) == 3 else None
        if transposed is None:
            transposed = isinstance(site.module, Conv1D)
            role = role if len(site.shape) == 2 else "other"
        group = leaders.setdefault(site.parent, name) if _reads_sublayer_input(site, role) else name
        # Runtimes hold all the routed experts of a layer in one module.
        part = f"{path}.experts" if role == "expert" else group
        yield MatrixParameter(name, site.shape, role, index, transposed, group, part)


def _site(layer: torch.nn.Module, name: str, module: torch.nn.Module, shape: tuple[int, ...]) -> _Site:
    steps = name.split(".")
    around: list[_Sublayer] = []
    innermost = 0
    for depth in range(1, len(steps)):
        class_name = type(layer.get_submodule(".".join(steps[:depth]))).__name__
        if sublayer := next((kind for kind, x in _SUBLAYER_CLASSES.items() if x.search(class_name)), None):
            around, innermost = [*around, sublayer], depth
    # An FFN inside attention or a norm is not the layer's FFN.
    is_odd = "other" in around or (len(set(around)) > 1 and around[-1] == "ffn") or any(map(TOWER.fullmatch, steps))
    return _Site(
        name, shape, module, "other" if is_odd else around[-1] if around else None, ".".join(steps[innermost:])
    )


def _role(site: _Site, has_experts: bool) -> MatrixRole:
    if has_experts and _ROUTER.search(site.path) and site.sublayer in ("ffn", None):
        return "router"
    if isinstance(site.module, torch.nn.Embedding):
        return "embedding"
    if site.path in _LOOSE_FFN and site.sublayer is None:
        return "ffn"
    is_linear = isinstance(site.module, (torch.nn.Linear, Conv1D))
    # Not, for one, the projections of a sparse-attention indexer inside the attention module.
    is_direct = _projection_path(site.in_sublayer) in (site.projection, "weight")
    if not is_direct or (len(site.shape) == 2 and not is_linear):
        return "other"
    if site.sublayer == "ffn":
        if site.projection not in _FFN_INPUTS + _FFN_OUTPUTS:
            return "other"
        if re.search(r"(^|\.)shared?_(experts?|mlp)\.", site.path):
            return "shared_expert" if has_experts else "ffn"
        return "expert" if len(site.shape) == 3 or "experts." in site.path else "ffn"
    if site.sublayer == "attention" and site.projection in _QKV + _OTHER_ATTENTION:
        return "attention"
    return "recurrent" if site.sublayer == "recurrent" and site.projection in _RECURRENT else "other"


def _reads_sublayer_input(site: _Site, role: MatrixRole) -> bool:
    if site.path.endswith(".linear.weight"):  # its wrapper may change the input
        return False
    if role == "attention":
        return site.projection in _QKV
    if role == "recurrent":
        return site.projection in ("in_proj_qkv", "in_proj_z")
    return role in ("ffn", "expert", "shared_expert") and site.projection in _FFN_INPUTS


def _stacks_transposed(site: _Site, stacks: list[_Site], hidden_size: int) -> bool | None:
    """Whether experts are [count, in, out]. None where that cannot be told."""
    if site not in stacks:
        return None
    if hasattr(site.module, "is_transposed"):  # transformers' experts interface declares it
        return bool(site.module.is_transposed)
    # Otherwise the hidden size shows it, as long as one of the stacks is not square.
    answers = {
        (stack.shape[1] == hidden_size) == (stack.projection in _FFN_INPUTS)
        for stack in stacks
        if stack.parent == site.parent
        and stack.shape[1:].count(hidden_size) == 1
        and stack.projection in _FFN_INPUTS + _FFN_OUTPUTS
    }
    return answers.pop() if len(answers) == 1 else None
