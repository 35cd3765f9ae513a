"""Options from a YAML file, as vLLM and trtllm-serve take them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from trtkit.cli.prompt_file import read_text
from trtkit.errors import TrtkitError

_SWITCH = {"true": True, "false": False}


def arguments_from(path: Path, options: Iterable[Any], given: Iterable[Any]) -> list[str]:
    """The file's options as they would be typed, but for those that were. Values stay text for the command to parse."""
    by_key = {name.removeprefix("--"): x for x in options for name in x.opts if name.startswith("--")}
    del by_key["config"]
    skipped, words = set(given), []
    for key, values in _entries(path):
        if (option := by_key.get(key)) is None:
            close = "".join(f" Did you mean {match}?" for match in get_close_matches(key, by_key, n=1))
            raise TrtkitError(f"{path}: this command has no option {key!r:.100}.{close}")
        if len(values) != 1 and not option.multiple:
            raise TrtkitError(f"{path}: {key} takes one value.")
        if option in skipped:
            continue
        if not option.is_flag:
            words += [f"--{key}={value}" for value in values]
        elif (is_on := _SWITCH.get(values[0].lower())) is None:
            raise TrtkitError(f"{path}: {key} must be true or false, not {values[0]!r:.100}.")
        else:
            words += [f"--{key}"] if is_on else option.secondary_opts[:1]
    return words


def _entries(path: Path) -> Iterator[tuple[str, list[str]]]:
    import yaml

    try:
        # Nodes keep repeated keys, and what was written: YAML would make 1.10 a number and `no` false.
        root = yaml.compose(read_text(path, "option"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('"<unicode string>",', "").split())
        raise TrtkitError(f"{path} is not valid YAML: {problem}") from None
    if not isinstance(root, yaml.MappingNode):
        raise TrtkitError(f"{path} must have an option on each line, such as `quant: int4`.")
    seen = set()
    for name, node in root.value:
        key, items = str(name.value).replace("_", "-"), node.value if isinstance(node, yaml.SequenceNode) else [node]
        if key in seen:
            raise TrtkitError(f"{path}: {key} is given twice. Give it once, with a list if it has several values.")
        if not all(isinstance(item, yaml.ScalarNode) and item.value for item in items):
            raise TrtkitError(f"{path}, line {name.start_mark.line + 1}: {key:.100} needs a value, or a list of them.")
        seen.add(key)
        yield key, [item.value for item in items]
