"""One repository of the Hugging Face hub, seen through its local cache."""

from __future__ import annotations

import errno
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.progress import note
from trtkit.storage.text_files import VOCABULARY_FILES, find_files, matches

_TIMEOUT_SECONDS = 10
_PAUSES_SECONDS = (1, 4)


class Repository:
    """Asks the hub once which commit and files are current. Without an answer, it has the files that are cached.

    `first_file` is one that every repository of the wanted kind has.
    """

    def __init__(self, name: str, first_file: str) -> None:
        import huggingface_hub as hub

        self.id, _, revision = name.partition("@")
        self._revision, self._first_file = revision or None, first_file
        self._commit: str | None = None
        self._folder: Path | None = None
        try:
            cached = hub.try_to_load_from_cache(self.id, first_file, revision=self._revision)
            self._folder = Path(cached).parent if isinstance(cached, str) else None
            info = self._model_info()
            self._commit, self.files = info.sha, [file.rfilename for file in info.siblings or ()]
        except Exception as error:  # the HTTP library, and so its errors, differ between releases
            if self._folder is None:
                raise self._explained(error) from error
            self.files = list(find_files(self._folder, ("*", "*/*")))

    @property
    def answered(self) -> bool:
        return self._commit is not None

    def open(self) -> Path:
        """The snapshot folder, which is named after its commit and holds at least the first file."""
        if self._folder is None or self._commit not in (None, self._folder.name):
            # Fetching by name, not by commit, is what lets the cache answer for that name when offline.
            self._folder = self._download(self._first_file, self._revision).parent
        return self._folder

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads the files that match one of `names`, which may be patterns, unless the cache has them."""
        folder, patterns = self.open(), list(names)
        if missing := [name for name in self.files if matches(name, patterns) and not (folder / name).exists()]:
            note(f"Downloading {missing[0] if len(missing) == 1 else f'{len(missing)} files'} of {self.id} ...")
        for name in missing:
            self._download(name, folder.name)

    def lacks(self, what: str) -> TrtkitError:
        if not self.answered:
            return TrtkitError(f"The hub cannot be reached, and the {what} of {self.id} are not in its local cache.")
        return TrtkitError(f"{self.id} has no {what} in safetensors or PyTorch format.")

    def _model_info(self) -> Any:
        """A busy hub is asked again, unless the cache has a tokenizer, which is fetched just before the weights."""
        import huggingface_hub as hub

        can_wait = not (self._folder and find_files(self._folder, VOCABULARY_FILES))
        for pause in _PAUSES_SECONDS if can_wait else ():
            try:
                return hub.model_info(self.id, revision=self._revision, timeout=_TIMEOUT_SECONDS)
            except Exception as error:
                if not _may_pass(error):
                    raise
            note(f"The hub is busy or slow. Asking again in {pause} s ...")
            time.sleep(pause)
        return hub.model_info(self.id, revision=self._revision, timeout=_TIMEOUT_SECONDS)

    def _download(self, name: str, revision: str | None) -> Path:
        import huggingface_hub as hub

        try:
            return Path(hub.hf_hub_download(self.id, name, revision=revision))
        except Exception as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> TrtkitError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return TrtkitError(
                f"{self.id} is a gated model. Accept its terms at https://huggingface.co/{self.id}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return TrtkitError(f"{self.id} has no revision {self._revision!r}.")
        if isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
            return TrtkitError(
                f"There is no folder {self.id!r}, and no such model on the Hugging Face hub. Check the spelling; "
                "for a private model, run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            return TrtkitError(f"The disk filled up while downloading {self.id}. Free some space or set HF_HOME.")
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        return TrtkitError(
            f"There is no folder {self.id!r}, and it could not be fetched from the Hugging Face hub: {reason}\n"
            "Check the spelling and the connection."
        )


def _may_pass(error: Exception) -> bool:
    """A rate limit, a fault of the server, or a slow answer. A connection that cannot be made is no such thing."""
    status = getattr(getattr(error, "response", None), "status_code", None) or 0
    return status == 429 or status >= 500 or type(error).__name__ == "ReadTimeout"
