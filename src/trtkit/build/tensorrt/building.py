"""The builds of the `tensorrt` and `onnx` backends. A dry run needs neither TensorRT nor onnx."""

from __future__ import annotations

from dataclasses import replace

from trtkit.build.job import BuildJob, BuildResult
from trtkit.build.tensorrt.target import PlanTarget, build_obstacle, choose_target, format_obstacle
from trtkit.errors import TrtkitError
from trtkit.kernels.onnx.passes import profiles


def build_plan(job: BuildJob) -> BuildResult:
    target = choose_target(job.gpu)
    if obstacle := format_obstacle(target.sm, job.subject.recipe):
        raise obstacle.error()
    obstacle = build_obstacle(target)
    if job.dry_run:
        notes = [f"This machine cannot build it: {obstacle}."] if obstacle else []
        result = job.result({}, [*notes, "TensorRT chooses the fusions, so only a build can list them."])
    elif obstacle:
        raise TrtkitError(f"Cannot build the plan: {obstacle}.")
    else:
        result = build_graph(job, target)
    return replace(result, target=str(target), profiles=[str(size) for size in profiles(job.subject.spec, job.limits)])


def build_graph(job: BuildJob, target: PlanTarget | None = None) -> BuildResult:
    """With `target`, the plan that is built from the graph takes its place."""
    from trtkit.build.tensorrt.writer import write_engine

    with job.decoder_weights() as checkpoint:
        return write_engine(job, checkpoint, target)
