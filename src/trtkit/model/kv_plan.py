"""How each layer holds its keys and values, so that no large channel drowns the others.

A cache of integers or FP8 gives one scale to all the channels of a head. The error that this puts into attention is
estimated from the weights. Where it is too large, keys are first smoothed, as in SmoothQuant, and cached without their
bias; both leave the scores the same. If that is not enough, the layer gets a finer type. Most models need none of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.kv_format import LARGEST_CODE, KvFormat
from trtkit.model.layers import Rope
from trtkit.model.magnitudes import Floats, Magnitudes, in_range, over_budget
from trtkit.model.spec import ModelSpec
from trtkit.progress import note

# A layer's noise is the variance that rounding adds to its attention scores, plus VALUE_WEIGHT times the relative
# variance that it adds to attention's output. The KL that results is up to four times the mean over the layers.
VALUE_WEIGHT = 4
NOISE_LIMITS = {"int8": 0.02, "fp8": 0.012, "int16": 5e-6}
WORTH_SMOOTHING = 1 / 12  # of the limit
RUINOUS_NOISE = 0.1
# In the first layers, values are often far smaller than the keys whose calibrated scale they share, and matter little.
EARLY_LAYERS = 1 / 8
MOST_EARLY_OUTPUT_NOISE = 0.03

# What is tried before the backend's own types. Smoothed INT8 is more precise than FP8, and no larger.
BYTE_DTYPES = {"auto": (), "int8": ("int8",), "fp8": ("fp8", "int8")}

AMAX_OVER_RMS = 2.0  # a head's amax, over the RMS of its largest channel
LARGE_BIAS = 2.0  # over the RMS of what varies in its channel
MOST_BIAS_CHANNELS = 256  # channels whose bias attention can add back
FP8_NOISE = 7e-4  # the relative variance of rounding to e4m3
# How many steps lie between zero and amax. FP8's are finer, but a CPU reads it in 32nds.
STEPS = {"int8": 127, "fp8": 448 * 32, "int16": 2**14}


@dataclass(frozen=True, eq=False)
class LayerCache:
    """A key is cached as `RoPE((key - key_bias) * key_factors)`, and its queries are `RoPE(query / key_factors)`.

    Both arrays are [KV heads, head size], apply after any query or key norm, and are None where they would do nothing.
    The factors are powers of two, equal in the two channels that RoPE rotates together. Attention must add the bias's
    term of each score, `RoPE(query) · RoPE(key_bias)`, but may leave out what is the same at every position.
    """

    dtype: str  # "int8", "fp8", or one of the backend's own
    scale: float | None = None  # calibrated; without it, each token has its own
    key_factors: Floats | None = None
    key_bias: Floats | None = None


def plan_kv_cache(
    magnitudes: Magnitudes, kv_format: KvFormat, own_dtypes: Sequence[str], adds_bias: bool = False
) -> list[LayerCache]:
    """`own_dtypes` are the backend's, narrowest first: "int16", or a name for floats, which need no care.

    The first is what "auto" means. `adds_bias` says whether the backend's attention can add a key bias back.
    """
    spec = magnitudes.spec
    if len(kv_format.scales) not in (0, spec.layers):
        raise TrtkitError("The engine does not hold one KV cache scale for each layer. Quantize the model again.")
    dtypes = [*BYTE_DTYPES[kv_format.dtype], *own_dtypes]
    if dtypes[0] not in NOISE_LIMITS:
        return [LayerCache(dtypes[0])] * spec.layers
    limit = NOISE_LIMITS[dtypes[0]]
    with np.errstate(all="ignore"):
        options = {
            layer: _options(_Layer(magnitudes, layer), dtypes, kv_format.scale_of(layer), limit, adds_bias)
            for layer in _caching_layers(spec)
        }
        chosen = {layer: next(remaining) for layer, remaining in options.items()}
        while worst := _too_noisy(spec, {layer: noise for layer, (_, noise) in chosen.items()}, limit):
            for layer in worst:
                chosen[layer] = next(options[layer])
    # A layer without a cache is listed as it was asked for, so that it departs from nothing.
    unused = LayerCache(dtypes[0], 1.0 if kv_format.scales else None)
    return [chosen[layer][0] if layer in chosen else unused for layer in range(spec.layers)]


def note_departures(kv_format: KvFormat, plan: Sequence[LayerCache]) -> None:
    """Says where an 8-bit cache is not the one that was asked for."""
    if not kv_format.quantized:
        return
    for dtype in sorted({held.dtype for held in plan} - {kv_format.dtype}):
        layers = name_layers([layer for layer, held in enumerate(plan) if held.dtype == dtype])
        name = "16-bit" if dtype == "auto" else dtype
        _note_once(f"The KV cache is {name} in {layers}, where {kv_format.dtype} loses too much.")
    own_scales = [layer for layer, held in enumerate(plan) if held.dtype == kv_format.dtype and not held.scale]
    if kv_format.scales and own_scales:
        _note_once(
            f"The KV cache has a scale for each token in {name_layers(own_scales)}, where one scale loses too much."
        )


def layers_ruined_by_calibration(magnitudes: Magnitudes, kv_format: KvFormat) -> list[int]:
    """Where a backend that applies the calibrated scales as they are, without smoothing, would lose too much."""
    with np.errstate(all="ignore"):
        noises = {
            layer: _Layer(magnitudes, layer).noise(LayerCache(kv_format.dtype, kv_format.scales[layer]))
            for layer in (_caching_layers(magnitudes.spec) if kv_format.scales else ())
        }
    return _too_noisy(magnitudes.spec, noises, RUINOUS_NOISE) if noises else []


class _Layer:
    """Estimates the noise of each way to hold one layer's cache."""

    def __init__(self, magnitudes: Magnitudes, layer: int) -> None:
        self.attention = magnitudes.spec.attention(layer)
        self.readers = [magnitudes.spec.attention(reader) for reader in magnitudes.spec.readers_of(layer)]
        self.heads = magnitudes.heads(layer)
        self.is_early = layer < EARLY_LAYERS * magnitudes.spec.layers
        self.rope = None if self.attention.mla else self.attention.rope
        self.partners = _partners(self.rope, self.heads.queries.shape[1])

    def smoothed(self, dtype: str, adds_bias: bool) -> LayerCache:
        """Without a large bias, and with no channel of a key much above the rest."""
        keys = self.heads.keys
        is_large = self._after_rope(keys.bias**2) > LARGE_BIAS**2 * self._after_rope(keys.variance)
        is_rotated = self.partners != np.arange(len(self.partners))
        if not adds_bias or (self.rope and self.rope.dims > MOST_BIAS_CHANNELS):
            is_large &= ~is_rotated
        # The bias of a channel that is not rotated adds a constant to all the scores, which is left out. Beside a sink,
        # or under a softcap, such a constant does change the result.
        if any(reader.sinks for reader in self.readers):
            is_large &= is_rotated
        is_capped = any(reader.softcap for reader in self.readers)
        bias = np.where(is_large, keys.bias, 0) if is_large.any() and not is_capped else None
        key_squares = self._key_squares(bias)
        # No rescaling changes the product of a channel's query and key. Each gets its square root, except that a key
        # gets no more than the median channel's, as the largest key sets the scale of all.
        products = np.sqrt(key_squares * self._after_rope(self.heads.queries))
        median = np.sort(products)[:, products.shape[1] // 2, None]
        exponents = np.rint(np.log2(np.clip(products, median / 256, median) / key_squares) / 2)
        return LayerCache(dtype, None, np.exp2(np.where(np.isfinite(exponents), exponents, 0)), bias)

    def noise(self, held: LayerCache) -> float:
        if held.dtype not in STEPS:
            return 0.0
        queries, keys = self._after_rope(self.heads.queries), self._key_squares(held.key_bias)
        if held.key_factors is not None:
            queries, keys = queries / held.key_factors**2, keys * held.key_factors**2
        values, readout = self.heads.values, self.heads.readout
        if not in_range(queries, keys, values.mean_square):
            return np.inf
        in_scores = (queries * _rounding(keys, held)).sum(1)
        if held.dtype == "int16":  # which rounds queries alike
            in_scores += (keys * _rounding(queries, held)).sum(1)
        in_output = (readout * _rounding(values.mean_square, held)).sum() / (readout * values.variance).sum()
        if held.scale and self.is_early:
            in_output = np.minimum(in_output, MOST_EARLY_OUTPUT_NOISE)
        return float(in_scores.mean() * self.attention.scale**2 + VALUE_WEIGHT * in_output)

    def _key_squares(self, removed_bias: Floats | None) -> Floats:
        variance, bias = self.heads.keys
        return self._after_rope(variance + np.square(bias if removed_bias is None else bias - removed_bias))

    def _after_rope(self, squares: Floats) -> Floats:
        """RoPE spreads each pair's size over both of its channels."""
        return (squares + squares[:, self.partners]) / 2


def _options(
    layer: _Layer, dtypes: Sequence[str], scale: float | None, limit: float, adds_bias: bool
) -> Iterator[tuple[LayerCache, float]]:
    """Ways to hold a layer, each with its noise, from what was asked for to what is safest."""
    if scale:
        yield (calibrated := LayerCache(dtypes[0], scale)), layer.noise(calibrated)
    for dtype in dtypes:
        # Scores that a rotated bias dominates magnify the rounding of earlier layers, and FP8 has too much of that.
        smoothings = [False, True] if adds_bias and dtype != "fp8" else [False]
        if layer.attention.mla:  # its keys are its values too, so they cannot be rescaled alone
            smoothings = []
        best = LayerCache(dtype)
        noise = layer.noise(best)
        for with_bias in smoothings:
            # Smoothing takes a little time. In 8 bits it is worth that well before the limit is reached.
            if dtype == "int16" or noise <= WORTH_SMOOTHING * limit:
                yield best, noise
            smoothed = layer.smoothed(dtype, with_bias)
            if (less := layer.noise(smoothed)) < noise / 2:
                best, noise = smoothed, less
        yield best, noise


def _caching_layers(spec: ModelSpec) -> list[int]:
    return [layer for layer, own in enumerate(spec.caches) if not own.is_empty]


def _too_noisy(spec: ModelSpec, noises: Mapping[int, float], limit: float) -> list[int]:
    """`noises` are by the layer that holds a cache, and count once for each layer that reads it.

    `limit` is on the mean. No one layer of a deep model may take more than a quarter of what all are allowed.
    """
    holders = [layer if own.kv_source is None else own.kv_source for layer, own in spec.attentions.items()]
    worst = over_budget([noises[layer] for layer in holders], limit, limit * max(1, len(holders) / 4))
    return sorted({holders[index] for index in worst})


def _rounding(squares: Floats, held: LayerCache) -> Floats:
    """The variance that rounding adds to each channel."""
    amax_squared = AMAX_OVER_RMS**2 * squares.max(1, keepdims=True)
    if held.scale:
        amax_squared = (held.scale * LARGEST_CODE[held.dtype]) ** 2
    even = amax_squared / np.float32(12 * STEPS[held.dtype] ** 2)
    return np.asarray(even + FP8_NOISE * squares if held.dtype == "fp8" else even, np.float32)


@cache
def _partners(rope: Rope | None, size: int) -> NDArray[np.intp]:
    """The channel that RoPE rotates with each one, or else that channel itself."""
    partners = np.arange(size)
    if rope:
        rotated = partners[: rope.dims]
        partners[: rope.dims] = rotated ^ 1 if rope.interleaved else (rotated + rope.dims // 2) % rope.dims
    return partners


_note_once = cache(note)  # a report opens one engine many times


def name_layers(layers: Sequence[int]) -> str:
    noun = "layers" if len(layers) > 1 else "layer"
    return f"{noun} {', '.join(map(str, layers))}"
