"""A model run by transformers in float32, a layer at a time, so that memory never holds all its weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from trtkit.convert.model import Model
from trtkit.convert.restore import RestoredSpan, restored_spans
from trtkit.errors import TrtkitError
from trtkit.model.families.portable import portable_config
from trtkit.model.weights import WeightInfo, by_layer

# Is given a weight's name, which matrix of its stack is meant, and the input of that matrix's GEMM, a row a token.
Observer = Callable[[str, int, torch.Tensor], None]
KV_CACHE = "the KV cache"  # under this name it is given keys and values, as attention reads them
_LOGIT_ELEMENTS = 1 << 26


def transformers_has(model: Model) -> bool:
    return portable_config(model.description, "float32")["model_type"] in transformers.CONFIG_MAPPING


class Reference:
    """Call `start`, then `run_layer` for each layer in order, then `logits` if they are wanted.

    Between layers it keeps one hidden state for each token.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._description = model, model.description
        self._family, self.spec = self._description.family, self._description.spec
        self._weights, self._layer_weights = model.weights, by_layer(model.weights.values())
        fields = portable_config(self._description, "float32")
        self._network = _without_weights(fields, model.manifest.source, self.spec.attention(0).head_size)
        # Not `base_model_prefix`, which transformers 4 has wrong for Gemma 3.
        body = "model" if hasattr(self._network, "model") else "transformer"
        self._layers = self._network.get_submodule(f"{body}.{self._family.layer_prefix}")
        self._empty = self._network.state_dict()
        self._keys = {key.removeprefix(f"{body}."): key for key in self._empty}
        self._windows = torch.empty(0)
        self._calls: dict[int, tuple[tuple[Any, ...], dict[str, Any]]] = {}  # each layer's masks and positions
        self._states: list[Any] = []  # for each window, as the last layer returned it

    @torch.no_grad()
    def start(self, windows: Sequence[Sequence[int]]) -> None:
        """Embeds windows of equal length, and notes what else the model hands to each layer."""
        self._windows, self._states = torch.tensor(windows), []

        def record(layer: int, hidden: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
            self._calls[layer] = args, options
            if layer == 0:
                self._states.append(hidden)
            if layer == self.spec.layers - 1:
                raise _Recorded
            state: torch.Tensor = self._states[-1]
            return state

        with self._loaded(x for x in self._weights.values() if x.role == "embedding"), self._layers_replaced(record):
            for window in self._windows:
                with suppress(_Recorded):
                    self._network(window[None], use_cache=False)

    @torch.no_grad()
    def run_layer(self, layer: int, observer: Observer | None = None) -> None:
        args, options = self._calls[layer]
        with (
            self._loaded(self._layer_weights[layer]) as held,
            _GemmInputs(held, observer) if observer else nullcontext(),
        ):
            for index, state in enumerate(self._states):
                hidden = state[0] if isinstance(state, tuple) else state
                self._states[index] = self._layers[layer](hidden, *args, **options)

    def logits(self) -> Generator[Iterator[NDArray[np.float32]], None, None]:
        """For each window in turn, [positions, vocabulary] in chunks of positions. A long one's are many gigabytes."""
        step = max(_LOGIT_ELEMENTS // self.spec.vocab_size, 1)
        with self._loaded(x for x in self._weights.values() if x.layer is None):
            for window, state in zip(self._windows, self._states, strict=True):
                yield (self._head(window, state, slice(at, at + step)) for at in range(0, len(window), step))

    @torch.no_grad()
    def _head(self, window: torch.Tensor, state: Any, positions: slice) -> NDArray[np.float32]:
        states = (state[0][:, positions], *state[1:]) if isinstance(state, tuple) else state[:, positions]
        with self._layers_replaced(lambda *_, **__: states):
            logits: NDArray[np.float32] = self._network(window[None, positions], use_cache=False).logits[0].numpy()
        return logits

    @contextmanager
    def _layers_replaced(self, forward: Callable[..., Any]) -> Iterator[None]:
        for index, layer in enumerate(self._layers):
            layer.forward = partial(forward, index)
        try:
            yield
        finally:
            for layer in self._layers:
                del layer.forward

    @contextmanager
    def _loaded(self, weights: Iterable[WeightInfo]) -> Iterator[list[tuple[torch.Tensor, RestoredSpan]]]:
        tensors: dict[str, torch.Tensor] = {}
        held = []
        for weight in weights:
            for key, restored in self._spans(weight):
                if key not in tensors:
                    tensors[key] = torch.empty(self._empty[key].shape)
                tensor = tensors[key]
                rows = tensor if tensor.ndim == 1 else tensor.T if restored.span.conv1d else tensor.flatten(0, -2)
                for start, run in restored.runs(self._model, self._family):
                    rows[start : start + len(run.values)] = torch.from_numpy(run.dequantized())
                held.append((tensor, restored))
        self._network.load_state_dict(tensors, strict=False, assign=True)
        try:
            yield held
        finally:
            self._network.load_state_dict({key: self._empty[key] for key in tensors}, strict=False, assign=True)

    def _spans(self, weight: WeightInfo) -> Iterator[tuple[str, RestoredSpan]]:
        """In the spelling that this release of transformers holds in memory."""
        owner, suffix = (weight.bias_of, ".bias") if weight.bias_of else (weight, ".weight")
        for matrix in range(weight.stack_shape[0]):
            for spans in self._family.spellings(self.spec, owner, matrix):
                keys = [self._keys.get(span.module + suffix) or self._keys.get(span.module, "") for span in spans]
                if all(keys):
                    yield from zip(keys, restored_spans(weight, matrix, spans), strict=True)
                    break
            else:
                raise TrtkitError(
                    f"transformers {transformers.__version__} has no place that trtkit knows for {weight.name}. "
                    "Upgrade trtkit, or install an earlier transformers."
                )


class _Recorded(Exception):
    """Ends a forward pass that has shown all that was wanted."""


class _GemmInputs(TorchFunctionMode):
    """Intercepts the GEMMs themselves, as stacked experts are no modules that a hook could be put on."""

    def __init__(self, held: list[tuple[torch.Tensor, RestoredSpan]], observer: Observer) -> None:
        super().__init__()
        self._observer = observer
        # By the address of their storage, each with its first element there.
        self._matrices: dict[int, list[tuple[int, RestoredSpan]]] = defaultdict(list)
        for tensor, restored in held:
            if tensor.ndim > 1 and restored.first_row == 0:
                start = 0 if restored.span.conv1d else restored.span.rows.start * tensor.shape[-1]
                self._matrices[tensor.untyped_storage().data_ptr()].append((start, restored))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("linear", "matmul", "__matmul__", "addmm") and len(args) >= 2 + (name == "addmm"):
            rows, weight = args[1:3] if name == "addmm" else args[:2]
            for start, restored in self._matrices.get(weight.untyped_storage().data_ptr(), ()):
                if 0 <= start - weight.storage_offset() < weight.numel():
                    self._observer(restored.weight.name, restored.matrix, rows.reshape(-1, rows.shape[-1]))
        if name == "scaled_dot_product_attention":
            for cached in args[1:3]:
                self._observer(KV_CACHE, 0, cached)
        elif name in ("matmul", "__matmul__") and args[1].ndim == 4:  # eager attention
            self._observer(KV_CACHE, 0, args[1])
        return func(*args, **(kwargs or {}))


def _without_weights(fields: dict[str, Any], owner: str, head_size: int) -> Any:
    """Only parameters go to the meta device: buffers, such as RoPE's frequencies, are computed as usual."""
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise TrtkitError(
            f"This needs transformers to run {owner}, and transformers {transformers.__version__} has no "
            f"{fields['model_type']} model. Plain int8 and fp8 weights need no such run."
        )
    if fields["model_type"] == "mistral" and fields.get("layer_types"):  # only this class of transformers reads them
        fields = fields | {"model_type": "ministral", "head_dim": head_size}
    config = transformers.AutoConfig.for_model(**fields)
    config._experts_implementation = "eager"  # a GEMM for each expert
    # Only eager attention applies softcapping, and in Falcon only SDPA applies ALiBi just once.
    attention = "eager" if fields.get("attn_logit_softcapping") else "sdpa"
    with register_module_parameter_registration_hook(_to_meta):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def _to_meta(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> Any:
    return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
