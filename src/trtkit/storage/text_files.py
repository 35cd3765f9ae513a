"""The tokenizer, chat-template and generation files, which travel with the weights through every stage."""

from __future__ import annotations

import codecs
import hashlib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.progress import note
from trtkit.storage.auto_tokenizer import RESOLVED, TOKENIZER, TOKENIZER_CONFIG, read_optional, resolve
from trtkit.storage.files import read_json, refuse_lfs_pointer, unreadable, write_json
from trtkit.storage.stored_files import MANIFEST

GENERATION_CONFIG = "generation_config.json"
# Patterns for the files that transformers may read. What they mean is for it to say.
VOCABULARY_FILES = (
    TOKENIZER,
    "tokenizer.[0-9]*.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece*.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*VOCABULARY_FILES, "merges.txt", TOKENIZER_CONFIG, *_TOKEN_FILES, *_TEMPLATE_FILES)

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
# All that `AutoTokenizer` wants from a model's config.json.
_CLASS_SETTINGS = ("model_type", "model_name", "tokenizer_class", "transformers_version")

Files = Mapping[str, Path]  # by name within a folder


def copy_text_files(source: Path, target: Path, *overrides: Path) -> None:
    """Copies from a model folder, then from each of `overrides`, and resolves the tokenizer unless that was done.

    `target` always gets a generation_config.json.
    """
    files = _merged(source, overrides)
    if not overrides and (source / RESOLVED).is_file() and _manifest(source):
        _copy(files | {RESOLVED: source / RESOLVED}, target)
    else:
        with _resolved(files, source) as scratch:
            _copy(find_files(scratch, (*TOKENIZER_FILES, RESOLVED)), target)
    write_json(target / GENERATION_CONFIG, _generation_config(source, overrides))


@contextmanager
def resolved_tokenizer(folder: Path) -> Iterator[Path]:
    """Yields a folder with `TOKENIZER` and `RESOLVED`.

    A folder in format 1 has only the model's own files, and may be read-only. Its result is kept under TRTKIT_HOME.
    """
    if (folder / RESOLVED).exists():
        yield folder
        return
    files, digest = _merged(folder, ()), hashlib.sha256(repr(_class_settings(folder)).encode())
    for name, path in files.items():
        digest.update(name.encode() + hashlib.sha256(_contents(path)).digest())
    kept = home() / "tokenizers" / digest.hexdigest()[:32]
    if all((kept / name).is_file() for name in (TOKENIZER, RESOLVED)):
        yield kept
        return
    with _resolved(files, folder) as scratch:
        if not (scratch / RESOLVED).exists():
            raise TrtkitError(f"{folder} has no tokenizer.")
        with suppress(OSError):  # it only saves time
            kept.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=kept) as partial:
                for name in (TOKENIZER, RESOLVED):
                    Path(shutil.copy(scratch / name, partial)).replace(kept / name)
        yield scratch


def find_files(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(
        name == pattern or (fnmatchcase(name, pattern) and name.count("/") == pattern.count("/"))
        for pattern in patterns
    )


def as_token_ids(value: Any) -> Any:
    """Editors and scripts write the id 2 as "2" or 2.0. What is no whole number stays as it is."""
    if isinstance(value, list):
        return [as_token_ids(item) for item in value]
    whole = re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", str(value).strip())
    return int(whole[1]) if whole else value


def _merged(source: Path, overrides: Iterable[Path]) -> dict[str, Path]:
    """Leaves out those files of the base model that would outrank an adapter's."""
    files = find_files(source, TOKENIZER_FILES)
    for folder in overrides:
        outranking: tuple[str, ...] = _TEMPLATE_FILES if (folder / TOKENIZER_CONFIG).is_file() else ()
        if find_files(folder, VOCABULARY_FILES):
            outranking += (*VOCABULARY_FILES, *(_TOKEN_FILES if outranking else ()))
        files = {name: path for name, path in files.items() if not matches(name, outranking)}
        files |= find_files(folder, TOKENIZER_FILES)
    if TOKENIZER in files:
        files.pop("tekken.json", None)  # it would send transformers to mistral-common, where that is installed
    return files


@contextmanager
def _resolved(files: Files, source: Path) -> Iterator[Path]:
    """A scratch folder with `files`, resolved if they hold a tokenizer. It holds no code that could be run."""
    with TemporaryDirectory(prefix="trtkit-tokenizer-") as name:
        scratch = Path(name)
        _copy(files, scratch)
        for file in (TOKENIZER_CONFIG, *_TOKEN_FILES, "chat_template.json"):
            if file in files:
                read_json(files[file])  # transformers would not say which file is damaged
        if vocabularies := [file for file in files if matches(file, VOCABULARY_FILES)]:
            write_json(scratch / "config.json", _class_settings(source))
            try:
                resolve(scratch)
            except TrtkitError as error:
                _explain(str(error).replace(name, str(source)), files, files[vocabularies[0]])
        yield scratch


def _explain(reason: str, files: Files, vocabulary: Path) -> None:
    if TOKENIZER in files:
        raise TrtkitError(
            f"transformers cannot read the tokenizer in {vocabulary.parent} ({', '.join(files)}): {reason}\n"
            "Get the model's own files again."
        )
    if TOKENIZER_CONFIG in files and read_json(files[TOKENIZER_CONFIG]).get("auto_map"):
        note("The tokenizer needs the model's own code, which trtkit never runs. The model will take only token ids.")
    else:
        note(
            f"transformers cannot make a tokenizer of {vocabulary}, so the model will take only token ids. "
            f"Get that file again, or add the model's {TOKENIZER}. Its last attempt ended with: {reason}"
        )


def _copy(files: Files, target: Path) -> None:
    for name, path in files.items():
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).write_bytes(_contents(path))


def _contents(path: Path) -> bytes:
    """Without the byte-order mark of a Windows editor, which transformers would refuse, or put in every prompt."""
    refuse_lfs_pointer(path)
    try:
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        if path.suffix == ".jinja":
            data.decode()
    except OSError as error:
        raise unreadable(path, error) from error
    except UnicodeDecodeError:
        raise TrtkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return data


def _manifest(folder: Path) -> dict[str, Any]:
    return read_optional(folder / MANIFEST)


def _class_settings(folder: Path) -> dict[str, Any]:
    manifest = _manifest(folder)
    if manifest and not (folder / TOKENIZER_CONFIG).exists():
        return {}  # in format 1, a lone tokenizer.json was used as it stood
    config = manifest.get("source_config") or read_optional(folder / "config.json")
    return {key: config[key] for key in _CLASS_SETTINGS if key in config}


def _generation_config(source: Path, overrides: Iterable[Path]) -> dict[str, Any]:
    paths = [folder / GENERATION_CONFIG for folder in (source, *overrides) if (folder / GENERATION_CONFIG).is_file()]
    generation, config = read_json(paths[-1]) if paths else {}, read_optional(source / "config.json")
    for key in _SPECIAL_TOKENS:
        given = (fields.get(key) for fields in (generation, config, config.get("text_config") or {}))
        if (value := next((value for value in given if value is not None), None)) is not None:
            generation[key] = as_token_ids(value)
    return generation
