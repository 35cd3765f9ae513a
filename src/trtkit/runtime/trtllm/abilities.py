"""What a folder can do on TensorRT-LLM, and the refusal of one that would give wrong results."""

from __future__ import annotations

from dataclasses import dataclass, replace

from trtkit import machine
from trtkit.build.backend import Backend
from trtkit.build.backends import TRTLLM_PYTORCH, backend_of
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm import support
from trtkit.build.trtllm.pytorch.padding import padded_spec
from trtkit.build.trtllm.pytorch.support import pytorch_fault, pytorch_obstacle, unapplied_window
from trtkit.build.trtllm.pytorch.tree import class_of, coded_formats, unchecked_window
from trtkit.errors import TrtkitError
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.parallelism import Layout
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.files import read_json
from trtkit.storage.source import CONFIG

_CHUNKS_MLA = (90, 100, 103, 120)  # on other GPUs it turns chunked prefill off, and only warns


@dataclass(frozen=True)
class Abilities:
    backend: Backend
    logits: bool
    max_seq_len: int
    max_num_tokens: int | None = None  # the PyTorch backend has no build that could have fixed it
    paged_context: bool = True  # which both block reuse and chunked prefill need
    reuses_blocks: bool = True  # a recurrent layer's state is not in them
    block_size: int = BLOCK_SIZE
    pads_logits: bool = False  # with zeros, which its log-probabilities would count as tokens
    samples_fully: bool = True  # with penalties, min_p and seeds
    # These are known once TensorRT-LLM has been imported.
    follows_schemas: bool = False
    draft_tokens: int = 0
    penalizes_drafts: bool = False

    @property
    def is_pytorch(self) -> bool:
        return self.backend is TRTLLM_PYTORCH

    @classmethod
    def of(cls, stored: EngineFolder, logits: bool) -> Abilities:
        """The PyTorch backend returns `logits` if asked to here."""
        subject, backend = BuildInput.stored_in(stored.folder, stored.manifest), backend_of(stored)
        _check_model(stored, subject, engines=backend is not TRTLLM_PYTORCH)
        config, spec = read_json(stored.folder / CONFIG), stored.spec
        try:
            if backend is TRTLLM_PYTORCH:
                theirs = class_of(subject)
                if theirs:
                    lengths, has_mla = [unchecked_window(subject)], bool(config.get("kv_lora_rank"))
                else:
                    lengths = [config.get("max_position_embeddings"), unapplied_window(subject.spec)]
                    has_mla = support.has_mla(subject.spec)
                return cls(
                    backend=backend,
                    logits=logits,
                    max_seq_len=min(filter(None, [*lengths, spec.max_positions])),
                    paged_context=not has_mla or all(gpu.sm in _CHUNKS_MLA for gpu in machine.driver().gpus),
                    reuses_blocks=theirs is None or theirs.reuses_blocks,
                    samples_fully=machine.trtllm_is_mended(),
                )
            built = config["build_config"]
            return cls(
                backend=backend,
                logits=built["gather_context_logits"],
                max_seq_len=built["max_seq_len"],
                max_num_tokens=built["max_num_tokens"],
                paged_context=built["plugin_config"]["use_paged_context_fmha"],
                block_size=built["plugin_config"]["tokens_per_block"],
                pads_logits=spec.vocab_size % subject.layout.tp != 0,
            )
        except (KeyError, TypeError) as error:
            raise TrtkitError(f"{stored.folder / CONFIG} is damaged ({error!r}). Build the engine again.") from error

    def usable(self, limits: Limits) -> Limits:
        """The limits that TensorRT-LLM is started with."""
        tokens = support.step_tokens(limits) if self.paged_context else limits.max_num_tokens
        if self.draft_tokens:  # every request's draft tokens must fit beside that
            tokens = max(tokens, support.WINDOWED_CHUNK + limits.max_batch_size * (1 + self.draft_tokens))
        return replace(
            limits,
            max_seq_len=min(limits.max_seq_len, self.max_seq_len),
            max_num_tokens=min(tokens, self.max_num_tokens or tokens),
        )


def check_split(stored: EngineFolder, subject: BuildInput, layout: Layout) -> None:
    """An export's tensors are whole, so it runs in any split for which it would have been written the same."""
    if backend_of(stored) is not TRTLLM_PYTORCH:
        raise TrtkitError(f"{stored.folder} was built in another split. Give --tp to `trtkit convert`, and build that.")
    split = replace(subject, layout=layout)
    if obstacle := pytorch_obstacle(split):
        raise TrtkitError(f"Cannot run {stored.folder} in this split: {obstacle}.")
    if subject.tree:
        is_same = coded_formats(subject).keys() <= coded_formats(split).keys()
    else:
        is_same = padded_spec(split.spec, layout, split.recipe) == padded_spec(split.spec, subject.layout, split.recipe)
    if not is_same:
        raise TrtkitError(
            f"{stored.folder} has sizes that do not suit this split. Export it again with the same --tp, --pp and --ep."
        )


def _check_model(stored: EngineFolder, subject: BuildInput, *, engines: bool) -> None:
    """An older trtkit, or one beside another TensorRT-LLM, may have made the folder."""
    if obstacle := (support.engine_fault if engines else pytorch_fault)(subject):
        raise TrtkitError(f"Cannot run {stored.folder}: {obstacle}.")
    if subject.tree:
        _check_no_code(stored)
    is_old = "revision" not in stored.manifest.details
    if is_old and not subject.tree and support.was_miscomputed(subject, stored.limits.max_seq_len, engines=engines):
        raise TrtkitError(
            f"{stored.folder} was made by an earlier trtkit, and TensorRT-LLM would compute wrong logits from it. "
            f"{'Build' if engines else 'Export'} it again from its checkpoint."
        )


def _check_no_code(stored: EngineFolder) -> None:
    """TensorRT-LLM opens configs and processors with trust_remote_code=True, whatever it is told."""
    for file in stored.folder.glob("*config.json"):
        if "auto_map" in read_json(file):
            raise TrtkitError(f"{file} names code to run (auto_map), and TensorRT-LLM would run it. Export it again.")
