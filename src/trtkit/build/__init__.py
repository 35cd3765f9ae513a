"""Checkpoint to engine."""

from trtkit.build.stage import BuildResult, build

__all__ = ["BuildResult", "build"]
