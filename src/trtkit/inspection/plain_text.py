"""An inspection as plain text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from trtkit.build.backends import BACKENDS
from trtkit.build.fit import USABLE_FRACTION
from trtkit.inspection.stored import Stored
from trtkit.inspection.summary import Inspection, LayerGroup, attention_kind, recurrent_kind
from trtkit.inspection.without_family import TreeInspection
from trtkit.model.costs import Cost, kv_element_bytes
from trtkit.model.kv_format import KvFormat
from trtkit.model.layers import AttentionSpec, FfnSpec, LayerSpec
from trtkit.model.spec import ModelSpec
from trtkit.model.tree_spec import NO_POSITION_LIMIT

_KINDS = {"huggingface": "Hugging Face model", "checkpoint": "checkpoint", "engine": "engine"}
_ROLES = {
    "ffn": "FFN", "expert": "routed experts", "shared_expert": "shared experts", "router": "routers",
    "recurrent": "recurrent mixers", "embedding": "embeddings", "other": "no known role", "vector": "norms and biases",
}  # fmt: skip


def render(inspection: Inspection | TreeInspection) -> str:
    if isinstance(inspection, TreeInspection):
        facts, counts = list(_tree_facts(inspection)), _roles(inspection)
    else:
        facts, counts = list(_facts(inspection)), _costs(inspection)
    facts += _common_facts(inspection)
    width = max(len(label) for label, _ in facts)
    sections = [
        f"{inspection.model} ({_KINDS[inspection.kind]})",
        "\n".join(f"{label:{width}}  {text}" for label, text in facts),
        counts,
        _formats(inspection),
        *([_backends_on_gpu(inspection)] if inspection.gpu else []),
    ]
    return "\n\n".join(sections)


def _facts(inspection: Inspection) -> Iterator[tuple[str, str]]:
    spec = inspection.spec
    yield "Family", f"{inspection.family}: {spec.layers} layers, hidden size {spec.hidden_size:,}"
    has_experts = inspection.active_parameters < inspection.parameters
    active = f" ({inspection.active_parameters:,} active for a token)" if has_experts else ""
    yield "Parameters", f"{inspection.parameters:,}{active}{_towers(inspection.tower_parameters)}"
    yield "Vocabulary", f"{spec.vocab_size:,}{', tied to the head' if spec.tied_head else ''}"
    yield from _each_kind("Attention", map(_attention, spec.attentions.values()), spec)
    yield from _each_kind("Recurrent", filter(None, map(_recurrent, spec.layer_specs)), spec)
    yield "Positions", _positions(spec)
    yield from _each_kind("FFN", map(_ffn, spec.ffns.values()), spec)
    bits = 8 * kv_element_bytes(KvFormat(inspection.kv_cache))
    yield "KV cache", f"{_size(inspection.kv_bytes_per_token)} a token, in {bits} bits"
    if inspection.state_bytes_per_request:
        yield "Recurrent state", f"{_size(inspection.state_bytes_per_request)} a request at any length, in 32 bits"
    yield "tp sizes", ", ".join(map(str, inspection.tp_sizes))


def _tree_facts(inspection: TreeInspection) -> Iterator[tuple[str, str]]:
    spec = inspection.spec
    yield (
        "Architecture",
        f"{spec.architecture} ({spec.model_type}): {spec.layers} layers, hidden size {spec.hidden_size:,}",
    )
    yield "Family", f"none: {spec.no_family}"
    yield "Parameters", f"{inspection.parameters:,}{_towers(spec.tower_parameters)}"
    yield "Vocabulary", f"{spec.vocab_size:,}{', tied to the head' if spec.tied_head else ''}"
    yield "Positions", "no limit" if spec.max_positions == NO_POSITION_LIMIT else f"{spec.max_positions:,}"
    yield "KV cache", "not counted without a family"
    for index, (name, count) in enumerate(inspection.unclassified.items()):
        yield "" if index else "No known role", f"{name} ({count}), left in floating point"


def _towers(parameters: int) -> str:
    return f", and {parameters:,} in towers, which are carried over" if parameters else ""


def _common_facts(inspection: Inspection | TreeInspection) -> Iterator[tuple[str, str]]:
    if inspection.quantized_by:
        yield "Quantized", inspection.quantized_by
    if inspection.bits_per_weight:
        yield "Bits a weight", f"{inspection.bits_per_weight:.2f}"
    for name, obstacle in inspection.obstacles.items():
        yield BACKENDS[name].title, f"cannot build it: {obstacle}" if obstacle else "supports this architecture"
    if inspection.stored:
        yield from _stored(inspection.stored)


def _each_kind(label: str, of_layers: Iterable[str], spec: ModelSpec) -> Iterator[tuple[str, str]]:
    """A line for each kind of layer, the most common first."""
    kinds = Counter(of_layers).most_common()
    for index, (text, count) in enumerate(kinds):
        yield "" if index else label, text if count == spec.layers else f"{text}, in {count} of the layers"


def _attention(attention: AttentionSpec) -> str:
    mla = attention.mla
    cache = f"a cache of rank {mla.kv_lora_rank}" if mla else f"{attention.kv_heads} for keys and values"
    extras = {
        "reading an earlier layer's KV cache": attention.kv_source is not None,
        "with sinks": attention.sinks,
        "with an output gate": attention.output_gate,
    }
    heads = f"{attention_kind(attention)}: {attention.heads} heads of size {attention.head_size}"
    return ", ".join([heads, cache, *(words for words, applies in extras.items() if applies)])


def _recurrent(layer: LayerSpec) -> str | None:
    if not (layer.recurrent and (state := layer.state)):
        return None
    return (
        f"{recurrent_kind(layer.recurrent)}: {state.heads} heads with a state of {state.key_size} x {state.value_size}"
    )


def _positions(spec: ModelSpec) -> str:
    ropes = [attention.rope for attention in spec.attentions.values()]
    kinds = {"rope": "RoPE" if any(ropes) else "not encoded", "alibi": "ALiBi", "learned": "learned"}
    text = f"{spec.max_positions:,}, {kinds[spec.positions]}"
    if scalings := dict.fromkeys(rope.scaling for rope in ropes if rope and rope.scaling != "none"):
        text += f" with {' and '.join(scalings)} scaling"
    for window, count in Counter(x.window for x in spec.attentions.values() if x.window).items():
        text += f"; a window of {window:,} in {count} of the layers"
    return text


def _ffn(ffn: FfnSpec) -> str:
    activation = f"gated {ffn.activation}" if ffn.gated else ffn.activation
    if not (experts := ffn.experts):
        return f"width {ffn.width:,}, {activation}"
    shared = f" and a shared one of {experts.shared_width:,}" if experts.shared_width else ""
    return f"{experts.top_k} of {experts.count} experts of width {experts.width:,}{shared}, {activation}"


def _stored(stored: Stored) -> Iterator[tuple[str, str]]:
    revision, lora = f" at {stored.revision[:12]}" if stored.revision else "", f", merged with {stored.lora}"
    yield "Made from", stored.source + revision + (lora if stored.lora else "")
    yield "Recipe", f"{stored.recipe}; floats are {stored.dtype}"
    for index, (part, own) in enumerate(stored.recipe.exceptions.items()):
        yield "" if index else "Exceptions", f"{part}: {own}"
    yield "On disk", _size(stored.file_bytes)
    if stored.backend:
        yield "Backend", stored.backend
    for label, sizes in (("Built for", stored.target), ("Split", stored.layout), ("Limits", stored.limits)):
        if sizes:
            yield label, ", ".join(f"{name} {size}" for name, size in sizes.items() if size)
    for index, fusion in enumerate(stored.fusions or ()):
        yield "" if index else "Fusions", fusion


def _costs(inspection: Inspection) -> str:
    def row(label: str, cost: Cost) -> list[str]:
        return [label, f"{cost.parameters:,}", f"{cost.flops:,}"]

    rows = [["", "Parameters", "FLOPs a token"]]
    kinds: dict[str, list[LayerGroup]] = {}
    for group in inspection.layers:
        kinds.setdefault(repr(group.parts), []).append(group)
    for groups in kinds.values():
        first, count = groups[0], sum(group.last - group.first + 1 for group in groups)
        which = f"layers {first.first} to {first.last}" if len(groups) == 1 else f"{count} layers like {first.first}"
        rows.append([f"Each of {which}" if count > 1 else f"Layer {first.first}", "", ""])
        labels = {"attention": "recurrent mixer"} if inspection.spec.layer_specs[first.first].recurrent else {}
        rows += [row(f"  {labels.get(part, part)}", cost) for part, cost in first.parts.items()]
    rows.append(["Whole model", "", ""])
    labels = {"attention": "attention and recurrent mixers"} if inspection.recurrent else {}
    rows += [row(f"  {labels.get(part, part)}", cost) for part, cost in inspection.parts.items()]
    rows.append(["  total", f"{inspection.parameters:,}", f"{inspection.flops_per_token:,}"])
    rows.append([f"  attending to {inspection.seq_len:,} tokens", "", f"+{inspection.attention_flops_per_token:,}"])
    return _table(rows)


def _roles(inspection: TreeInspection) -> str:
    rows = ([_ROLES.get(role, role), f"{count:,}"] for role, count in inspection.role_parameters.items())
    return _table([["", "Parameters"], *rows])


def _formats(inspection: Inspection | TreeInspection) -> str:
    if isinstance(inspection, TreeInspection) or not (gpu := inspection.gpu):
        return _table([["Format", "Weights"], *([name, _size(size)] for name, size in inspection.weight_bytes.items())])
    rows = [["Format", "Weights", "On each GPU", "Fits", "Room for KV tokens", "Decode ceiling"]]
    for name, fit in inspection.fits.items():
        ceiling = f"{fit.decode_tokens_per_s:,.0f} tokens/s" if fit.fits else "-"
        sizes = _size(inspection.weight_bytes[name]), _size(fit.weight_bytes)
        rows.append([name, *sizes, "yes" if fit.fits else "no", f"{fit.kv_tokens:,}" if fit.kv_bytes else "-", ceiling])
    needs = next(iter(inspection.fits.values()))
    state = f" and {_size(needs.state_bytes)} of recurrent state" if needs.state_bytes else ""
    card = f"{gpu.name} ({USABLE_FRACTION:.0%} of {gpu.memory_gib} GiB, {gpu.bandwidth_gb_per_s:,} GB/s)"
    return (
        f"On {inspection.gpus} x {card}, "
        f"{inspection.batch_size:,} x {inspection.seq_len:,} tokens take {_size(needs.kv_bytes)} of KV cache{state} "
        "on each GPU.\n" + _table(rows)
    )


def _backends_on_gpu(inspection: Inspection | TreeInspection) -> str:
    """Each "no" has the number of its reason, as many share one."""
    reasons: dict[str, int] = {}
    rows = [["Runs there, with --quant", *inspection.obstacles]]
    for quant, obstacles in inspection.gpu_obstacles.items():
        whys = obstacles.values()
        rows.append([quant, *(f"no ({reasons.setdefault(why, len(reasons) + 1)})" if why else "yes" for why in whys)])
    return "\n".join([_table(rows), *(f"({number}) {why}." for why, number in reasons.items())])


def _table(rows: Sequence[Sequence[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([label.ljust(first), *map(str.rjust, cells, others)]) for label, *cells in rows)
    return "\n".join(line.rstrip() for line in lines)


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 4)
    return f"{size / 1024**power:.4g} {'KMGT'[power - 1]}iB"
