"""The `transformers` backend's engine: the checkpoint itself, in ModelOpt's Hugging Face layout."""

from __future__ import annotations

from dataclasses import replace

from trtkit.build.build_input import BuildInput
from trtkit.build.job import BuildJob, BuildResult
from trtkit.convert.hf_layout.writer import write_hf_folder
from trtkit.convert.model import open_model
from trtkit.errors import TrtkitError, Unsupported
from trtkit.storage.engine_folder import engine_details
from trtkit.storage.manifest import installed_versions
from trtkit.storage.source import locate


def write_engine(job: BuildJob) -> BuildResult:
    if not job.dry_run:
        with job.make_checkpoint(dtype="auto") as folder:
            model = open_model(locate(folder))
            details = engine_details(job.backend.name, job.limits, []) | installed_versions(["transformers"])
            manifest = replace(model.manifest, kind="engine", details=details)
            write_hf_folder(model, job.folder, manifest, source=job.source.folder)
    return job.result({})


def class_obstacle(subject: BuildInput) -> Unsupported | None:
    """A few families are for models whose code is not in transformers."""
    if subject.tree:
        return None
    from trtkit.convert.module_tree.analysis import outline_of

    try:
        outline_of(subject.description.config.fields, "this model")
    except TrtkitError:
        return Unsupported(f"transformers has no code of its own for this {subject.family.model_type} model")
    return None
