"""Finds the text decoder in a module tree: its layers, its embedding and head, and what is not part of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from trtkit.convert.module_tree.outline import MatrixParameter, MatrixRole, Outline, is_inside
from trtkit.convert.module_tree.roles import TOWER, layer_matrices, matrices_of
from trtkit.convert.module_tree.skeleton import build_skeleton
from trtkit.errors import TrtkitError
from trtkit.model.tree_spec import NO_POSITION_LIMIT, TreeSpec

_CONTEXT_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
_TRAINED_LENGTH = "original_max_position_embeddings"


def outline_of(fields: Mapping[str, Any], owner: str) -> Outline:
    """From the fields of a config.json."""
    return analyze(build_skeleton(fields, owner), owner)


def analyze(network: Any, owner: str) -> Outline:
    paths = {module: path for path, module in network.named_modules()}
    embedding, head = _embedding_and_head(network, owner)
    decoder = _decoder(network, paths[embedding])
    layers = tuple(_layers(network.get_submodule(decoder), decoder))
    if not layers:
        raise _unrecognized(network, owner, "layers")
    towers = tuple(_towers(network, "", decoder, paths[head]))
    embedding_name, head_name = f"{paths[embedding]}.weight", f"{paths[head]}.weight"

    parameters = {
        name: parameter
        for name, parameter in network.named_parameters(remove_duplicate=False)
        if not is_inside(name, towers)
    }
    owners = {id(embedding.weight): embedding_name}
    ties = {name: first for name, x in parameters.items() if (first := owners.setdefault(id(x), name)) != name}

    matrices = {}
    for name, module, parameter in matrices_of(network, ""):
        if name in parameters and not is_inside(name, layers):
            is_table = isinstance(module, torch.nn.Embedding)
            role: MatrixRole = "head" if name == head_name else "embedding" if is_table else "other"
            matrices[name] = MatrixParameter(name, tuple(parameter.shape), role, None, False, name, name)
    text = network.config.get_text_config(decoder=True)
    hidden_size = getattr(text, "hidden_size", None) or embedding.weight.shape[1]
    for index, path in enumerate(layers):
        matrices |= {x.name: x for x in layer_matrices(network.get_submodule(path), path, index, hidden_size)}

    lengths = (getattr(text, key, None) for key in _CONTEXT_LENGTHS)
    return Outline(
        model_type=network.config.model_type,
        architecture=type(network).__name__,
        decoder=decoder,
        layers=layers,
        embedding=embedding_name,
        head=head_name,
        ties=ties,
        towers=towers,
        vocab_size=head.weight.shape[0],
        hidden_size=hidden_size,
        max_positions=next((length for length in lengths if isinstance(length, int) and length > 0), None),
        parameter_count=sum(x.numel() for name, x in parameters.items() if name not in ties),
        matrices=matrices,
    )


def summarize(network: Any, outline: Outline, fields: Mapping[str, Any], no_family: str) -> TreeSpec:
    """`fields` are those of its config.json."""
    text, max_positions = network.config.get_text_config(decoder=True), outline.max_positions or NO_POSITION_LIMIT
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    trained = getattr(text, _TRAINED_LENGTH, None) or rope.get(_TRAINED_LENGTH)
    named = next(iter(fields.get("architectures") or ()), None)
    return TreeSpec(
        model_type=fields["model_type"],
        architecture=named if named in dir(transformers) else outline.architecture,
        vocab_size=outline.vocab_size,
        hidden_size=outline.hidden_size,
        layers=len(outline.layers),
        max_positions=max_positions,
        default_length=min(trained, max_positions) if trained and "long_factor" in rope else max_positions,
        tied_head=outline.tied_head,
        parameter_count=outline.parameter_count,
        has_experts=any(matrix.role in ("expert", "router") for matrix in outline.matrices.values()),
        no_family=no_family,
        tower_parameters=sum(x.numel() for name, x in network.named_parameters() if outline.in_tower(name)),
    )


def _embedding_and_head(network: Any, owner: str) -> tuple[Any, Any]:
    try:
        embedding = network.get_input_embeddings()
    except (NotImplementedError, AttributeError) as error:
        raise _unrecognized(network, owner, "embedding") from error
    if not hasattr(embedding, "weight"):  # a wrapper around the table
        embedding = next((x for x in embedding.modules() if isinstance(x, torch.nn.Embedding)), None)
    head = network.get_output_embeddings()
    if head is None:
        head = next((x for path, x in network.named_modules() if path.rpartition(".")[2] == "lm_head"), None)
    for what, module in (("embedding", embedding), ("head", head)):
        if not hasattr(module, "weight"):
            raise _unrecognized(network, owner, what)
    return embedding, head


def _decoder(network: Any, embedding: str) -> str:
    """The innermost model with layers that is, or else lies beside, the embedding's module."""
    text = type(network.config.get_text_config(decoder=True))
    models = {
        path: module
        for path, module in network.named_modules()
        if path and isinstance(module, PreTrainedModel) and any(_layers(module, path))
    }
    of_text = [path for path, module in models.items() if type(module.config) is text]
    around = [path for path in of_text or models if is_inside(embedding, (path,))]
    return max(around, key=len) if around else next(iter(of_text), str(network.base_model_prefix))


def _layers(module: torch.nn.Module, path: str) -> Iterator[str]:
    """The members of the outermost lists of blocks. A few models have several such lists."""
    for name, child in module.named_children():
        if TOWER.fullmatch(name):
            continue
        if not isinstance(child, torch.nn.ModuleList):
            yield from _layers(child, f"{path}.{name}")
        elif any(len(list(matrices_of(member, ""))) > 1 for member in child):
            yield from (f"{path}.{name}.{index}" for index in range(len(child)))


def _towers(module: torch.nn.Module, prefix: str, decoder: str, head: str) -> Iterator[str]:
    """What is named as a tower, and every sibling of a decoder that lies inside a multimodal model."""
    config: Any = getattr(module, "config", None)
    is_multimodal = isinstance(module, PreTrainedModel) and config.get_text_config(decoder=True) is not config
    for name, child in module.named_children():
        path = prefix + name
        if any(is_inside(kept, (path,)) for kept in (decoder, head)):
            yield from _towers(child, f"{path}.", decoder, head)
        elif (TOWER.fullmatch(name) or (is_multimodal and prefix != f"{decoder}.")) and child.state_dict():
            yield path
    if is_multimodal and prefix != f"{decoder}.":
        yield from (prefix + name for name, _ in module.named_parameters(recurse=False))


def _unrecognized(network: Any, owner: str, what: str) -> TrtkitError:
    return TrtkitError(f"trtkit cannot find the text decoder's {what} in {owner}, a {type(network).__name__}.")
