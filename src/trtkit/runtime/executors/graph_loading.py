"""Opens the executor of a `tensorrt` engine or an `export onnx` folder, after the checks that need no library."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trtkit.build.tensorrt.target import PlanTarget, onnx_obstacle, run_obstacle, torch_obstacle
from trtkit.errors import TrtkitError
from trtkit.kernels.onnx.passes import PLAN_FILE, Size
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.manifest import MANIFEST, check_contents

if TYPE_CHECKING:
    from trtkit.runtime.executors.graph import GraphExecutor, Session

_FP16_BYTES = 2


def open_graph_executor(
    stored: EngineFolder, limits: Limits, *, kv_cache_tokens: int | None = None, threads: int | None = None
) -> GraphExecutor:
    spec, details = stored.manifest.family_spec, stored.manifest.details
    try:
        profiles, max_blocks = [Size(*size) for size in details["profiles"]], int(details["max_blocks"])
        target = PlanTarget(**details["target"]) if details["target"] else None  # a graph has none
    except (KeyError, TypeError, ValueError) as error:
        raise TrtkitError(f"{stored.folder / MANIFEST} is damaged ({error!r}). Build the engine again.") from error
    session = _plan_session(stored, target, profiles) if target else _onnx_session(stored, threads)

    from trtkit.runtime.executors.graph import GraphExecutor

    if kv_cache_tokens:
        blocks = -(-kv_cache_tokens // BLOCK_SIZE)
    else:
        token_bytes = sum(cache.bytes_per_token(_FP16_BYTES) for cache in spec.caches)
        blocks = max(1, session.spare_bytes() // (BLOCK_SIZE * token_bytes))
    return GraphExecutor(spec, session, profiles, min(blocks, max_blocks, limits.usable_blocks))


def _plan_session(stored: EngineFolder, target: PlanTarget, profiles: list[Size]) -> Session:
    if obstacle := run_obstacle(target) or torch_obstacle():
        raise TrtkitError(f"{stored.folder} is a TensorRT plan for {target}, and {obstacle}.")
    check_contents(stored.folder, stored.manifest)

    from trtkit.runtime.executors.tensorrt_session import TensorrtSession

    return TensorrtSession(stored.folder / PLAN_FILE, target.library, profiles)


def _onnx_session(stored: EngineFolder, threads: int | None) -> Session:
    if obstacle := onnx_obstacle(("onnxruntime",)):
        raise TrtkitError(f"{stored.folder} is an ONNX graph, and {obstacle}.")
    check_contents(stored.folder, stored.manifest)

    from trtkit.runtime.executors.onnx_session import OnnxSession

    return OnnxSession(stored, threads)
