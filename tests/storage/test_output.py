import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.specs import BASE
from trtkit.errors import TrtkitError
from trtkit.model.recipe import Recipe
from trtkit.storage.manifest import Manifest, write_manifest
from trtkit.storage.output import atomic_folder, set_aside_if_changed


def write(path, text="first", during=lambda: None, **options):
    with atomic_folder(path, **options) as folder:
        (folder / "config.json").write_text(text)
        write_manifest(folder, Manifest("checkpoint", "test", None, BASE, "float16", Recipe()))
        during()


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_text() for path in folder.rglob("*")}


def test_nothing_is_at_the_path_until_the_end(tmp_path):
    output, seen = tmp_path / "new" / "out", []
    write(output, during=lambda: seen.append(output.exists()))
    assert seen == [False] and list(output.parent.iterdir()) == [output]


def test_an_empty_folder_and_an_earlier_output_are_replaced(tmp_path):
    (output := tmp_path / "out").mkdir()
    write(output)
    write(output, "second")
    assert (output / "config.json").read_text() == "second" and list(tmp_path.iterdir()) == [output]


def test_a_link_to_another_disk_is_followed(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real" / "config.json").exists()


@pytest.mark.parametrize("earlier_output", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "results/run.csv", "config.json", "trtkit.json"])
def test_someones_file_is_never_replaced(name, earlier_output, tmp_path):
    output = tmp_path / "out"
    if earlier_output:
        write(output)
    (output / name).parent.mkdir(parents=True, exist_ok=True)
    (output / name).write_text("mine!")
    before = contents(tmp_path)

    with pytest.raises(TrtkitError, match=f"holds {Path(name).parts[0]}"):
        write(output, "second", during=pytest.fail)

    assert contents(tmp_path) == before


def test_a_file_that_arrives_meanwhile_is_kept(tmp_path):
    (output := tmp_path / "out").mkdir()
    with pytest.raises(TrtkitError, match=r"holds notes\.txt"):
        write(output, during=lambda: (output / "notes.txt").write_text("mine"))
    assert contents(tmp_path) == {"out": False, "out/notes.txt": "mine"}


def test_the_earlier_output_returns_if_the_swap_is_interrupted(tmp_path, monkeypatch):
    write(tmp_path / "out")
    before, rename = contents(tmp_path), Path.rename

    def interrupted(path, target):
        if path.name == "output":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out", "second")
    assert contents(tmp_path) == before


KILLED_BEFORE_THE_LAST_RENAME = """
import os, pathlib, sys
from trtkit.storage.output import set_aside_if_changed, atomic_folder
rename = pathlib.Path.rename
pathlib.Path.rename = lambda path, to: os.kill(os.getpid(), 9) if path.name == "output" else rename(path, to)
with atomic_folder(sys.argv[1]) as folder:
    (folder / "weights").write_text("many gigabytes")
"""


def test_what_a_killed_process_left_is_cleared_and_the_earlier_output_returns(tmp_path):
    write(output := tmp_path / "out [é]")
    (tmp_path / "out [é].trtkit-partial-mine").mkdir()
    before, environment = contents(tmp_path), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    killed = subprocess.run([sys.executable, "-c", KILLED_BEFORE_THE_LAST_RENAME, output], env=environment)
    assert killed.returncode == -signal.SIGKILL and not output.exists()
    with pytest.raises(ZeroDivisionError):
        write(output, "second", during=lambda: 1 / 0)
    assert contents(tmp_path) == before


def test_two_writers_leave_each_other_alone(tmp_path):
    write(tmp_path / "out", "slower", during=lambda: write(tmp_path / "out", "quicker"))
    assert (tmp_path / "out/config.json").read_text() == "slower" and len(list(tmp_path.iterdir())) == 1


def test_too_little_room_is_found_before_writing(tmp_path):
    with pytest.raises(TrtkitError, match=r"needs 1,000,000,000,000 MB, and its disk has .* free"):
        write(tmp_path / "out", during=pytest.fail, size=10**18)


@pytest.mark.parametrize(
    ("path", "message"), [("file", "is a file"), ("file/out", "Could not write"), (".", "current")]
)
def test_a_path_that_cannot_become_the_folder_is_refused(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("mine")
    with pytest.raises(TrtkitError, match=message):
        write(path)
    assert contents(tmp_path) == {"file": "mine"}


def write_weights(path):
    with atomic_folder(path) as folder:
        (folder / "rank0.safetensors").write_bytes(ROWS[0] + ROWS[1] + bytes(5 * 2**20))
        write_manifest(folder, Manifest("checkpoint", "test", None, BASE, "float16", Recipe()))


ROWS = (bytes(range(256)) * 4, bytes(range(128)) * 8)


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: ROWS[1] + ROWS[0] + data[2048:],
        lambda data: data[:-1] + b"\1",
        lambda data: data[4 * 2**20 :] + data[: 4 * 2**20],
        lambda data: data + b"\0",
        lambda data: b"",
    ],
    ids=["swapped rows", "last byte", "swapped pieces", "longer", "empty"],
)
def test_edited_weights_are_never_replaced(edit, tmp_path):
    write_weights(tmp_path / "out")
    write_weights(tmp_path / "out")
    file = tmp_path / "out/rank0.safetensors"
    file.write_bytes(edited := edit(file.read_bytes()))
    with pytest.raises(TrtkitError, match=r"holds rank0\.safetensors"):
        write_weights(tmp_path / "out")
    assert file.read_bytes() == edited


def test_an_edited_manifest_is_never_replaced(tmp_path):
    write(tmp_path / "out")
    manifest = tmp_path / "out/trtkit.json"
    manifest.write_text(manifest.read_text().replace('"test"', '"my/model"'))
    with pytest.raises(TrtkitError, match=r"holds trtkit\.json"):
        write(tmp_path / "out", "second")


def test_a_changed_folder_is_set_aside_whole(tmp_path):
    write(output := tmp_path / "out")
    set_aside_if_changed(output, tmp_path / "shelf")
    assert output.exists() and not (tmp_path / "shelf").exists()
    (output / "config.json").write_text("mine")
    before = contents(output)
    set_aside_if_changed(output, tmp_path / "shelf")
    assert not output.exists() and list(map(contents, (tmp_path / "shelf").iterdir())) == [before]
