"""Has TensorRT build a plan from the graph."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

from trtkit.build.tensorrt.log import open_library
from trtkit.build.tensorrt.target import RTX, PlanTarget
from trtkit.kernels.onnx.passes import Size, input_shapes, kv_width, pool_names
from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.spec import ModelSpec
from trtkit.progress import progress

_USUAL = Size(requests=8, tokens=256, pages=16)  # what kernels are chosen for


def write_plan(
    graph: Path, plan: Path, target: PlanTarget, spec: ModelSpec, profiles: Sequence[Size], max_blocks: int
) -> str:
    """Returns TensorRT's listing of the plan's kernels."""
    library = open_library(target.library)
    api = library.api
    library.messages.clear()
    builder = api.Builder(library.logger)
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, library.logger)
    config = builder.create_builder_config()
    config.profiling_verbosity = api.ProfilingVerbosity.DETAILED
    if target.library == RTX:
        config.num_compute_capabilities = 1
        library.check(
            "take the target", config.set_compute_capability(getattr(api.ComputeCapability, f"SM{target.sm}"), 0)
        )
    for largest in profiles:
        config.add_optimization_profile(_profile(builder, spec, largest, max_blocks))

    def work() -> Any:
        library.check("read the graph", parser.parse_from_file(str(graph)))
        return builder.build_serialized_network(network, config)

    # In a thread, because TensorRT would swallow a Ctrl-C that arrived in one of its calls to Python.
    given_up = Event()
    config.progress_monitor = monitor = _monitor(api, given_up)
    with progress(f"Building the plan for {target}"), ThreadPoolExecutor(1) as pool:
        try:
            built = pool.submit(work).result()
        finally:
            given_up.set()
    del monitor  # TensorRT holds no reference of its own
    library.check("build the plan", built is not None)
    plan.write_bytes(built)

    if target.library == RTX:  # its inspector needs a GPU, and its log has the same lines
        return "\n".join(message.text for message in library.messages)
    runtime = api.Runtime(library.logger)
    engine = runtime.deserialize_cuda_engine(built)
    library.check("load the new plan", engine is not None)
    return str(engine.create_engine_inspector().get_engine_information(api.LayerInformationFormat.ONELINE))


def _profile(builder: Any, spec: ModelSpec, largest: Size, max_blocks: int) -> Any:
    profile = builder.create_optimization_profile()
    usual = input_shapes(spec, Size(*map(min, _USUAL, largest)))
    for name, shape in input_shapes(spec, largest).items():
        profile.set_shape(name, (1,) * len(shape), usual[name], shape)
    blocks = (1, min(_USUAL.requests * _USUAL.pages, max_blocks), max_blocks)
    for name in pool_names(spec):
        profile.set_shape(name, *((count, BLOCK_SIZE, kv_width(spec)) for count in blocks))
    return profile


def _monitor(api: Any, given_up: Event) -> Any:
    class Monitor(api.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, *_: object) -> None: ...

        def phase_finish(self, *_: object) -> None: ...

        def step_complete(self, *_: object) -> bool:
            return not given_up.is_set()

    return Monitor()
