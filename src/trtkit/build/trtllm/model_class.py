"""The file that `trtllm-build --model_cls_file` loads.

It is loaded under another name, so the class lives elsewhere, where the processes of `--workers` can import it.
"""

from trtkit.build.trtllm.staging import StagedModel

__all__ = ["StagedModel"]
