"""Checkpoint to engine."""

from trtkit.build.builder import BuildResult, build

__all__ = ["BuildResult", "build"]
