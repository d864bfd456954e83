"""Outputs that say which extension they came from, and folders of them that are replaced whole."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..logs import give_up
from ..model.storage import flush, replacing_file, writing

MANIFEST = "lightning-extend.json"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing_file(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """What ``write_json`` wrote, or nothing if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict):
        give_up(f"what {path} says", "it is damaged")
        return {}
    return content


def manifest(facts: Mapping[str, Any], folder: Path, files: Iterable[Path]) -> dict[str, Any]:
    """The facts, and the SHA-256 of each of the folder's files that they are true of."""
    return {**facts, "files": {path.relative_to(folder).as_posix(): _sha256(path) for path in sorted(files)}}


def is_listed(path: Path, manifest_file: Path) -> bool:
    """Whether the file is as its manifest says, and so ours."""
    return _has_checksum(path, read_json(manifest_file).get("files", {}).get(path.name, ""))


def keep_a_copy(path: Path) -> None:
    """For a file that is about to be replaced, and is not known to be ours."""
    place = _place_aside(path)
    with replacing_file(place) as draft:
        shutil.copyfile(path, draft)
    print(f"Kept the earlier {path.name} as {place}, as it may hold work of yours.")


@contextmanager
def replacing_folder(folder: Path, facts: Mapping[str, Any], stale: Sequence[str] = ()) -> Iterator[Path]:
    """An empty folder to fill. Once it is whole it gets a manifest, and takes the place of ``folder``.

    Of the earlier files, only those that match their own manifest are deleted. The others stay, or are set aside if
    a new file has their name.

    Args:
        folder: The folder to create or replace.
        facts: What the manifest says besides its list of files. They are read at the end, so the block may add some.
        stale: Patterns of names that would be read as a part of the new content, and so are set aside too.
    """
    switch = _Switch(folder.resolve(), stale)  # A link stays, and its target is replaced.
    with writing(folder):
        switch.folder.parent.mkdir(parents=True, exist_ok=True)
        switch.settle()
        with TemporaryDirectory(prefix=f".{folder.name}.", suffix=".partial", dir=switch.folder.parent) as scratch:
            fresh = Path(scratch, "new")
            fresh.mkdir()
            yield fresh
            files = [path for path in fresh.rglob("*") if path.is_file()]
            for path in files:
                flush(path)
            write_json(fresh / MANIFEST, manifest(facts, fresh, files))
            switch.to(fresh)


class _Switch:
    """Exchanges a folder's content. The user's files never enter the scratch folder, which is deleted unseen."""

    def __init__(self, folder: Path, stale: Sequence[str]) -> None:
        self.folder, self.stale = folder, stale
        self.earlier = folder.with_name(f".{folder.name}.earlier")
        self.aside = _place_aside(folder)

    def to(self, fresh: Path) -> None:
        try:
            if self.folder.exists():
                shutil.copymode(self.folder, fresh)
                self.folder.rename(self.earlier)
            fresh.rename(self.folder)
        finally:
            self.settle()

    def settle(self) -> None:
        """Undoes or completes a switch, wherever this process or a killed one left it."""
        if not self.earlier.exists():
            return
        if not self.folder.exists():
            self.earlier.rename(self.folder)
            return
        listed = read_json(self.earlier / MANIFEST).get("files")
        if listed is not None:
            self._delete_unchanged(listed)
            (self.earlier / MANIFEST).unlink()
        self._carry_over(self.earlier)

    def _delete_unchanged(self, listed: Mapping[str, str]) -> None:
        tops = {name.partition("/")[0] for name in listed}
        for top in [path for path in self.earlier.iterdir() if path.name in tops and not path.is_symlink()]:
            for path in [top, *top.rglob("*")]:
                checksum = listed.get(path.relative_to(self.earlier).as_posix())
                if checksum is not None and _has_checksum(path, checksum):
                    path.unlink()

    def _carry_over(self, source: Path) -> None:
        for path in sorted(source.iterdir()):
            name = path.relative_to(self.earlier)
            target = self.folder / name
            if path.is_dir() and not path.is_symlink() and target.is_dir():
                self._carry_over(path)
            elif target.is_file() and _has_checksum(path, _sha256(target)):
                path.unlink()  # The new file is the same, so nothing is lost.
            elif target.exists() or any(map(name.match, self.stale)):
                (self.aside / name).parent.mkdir(parents=True, exist_ok=True)
                path.rename(self.aside / name)
                print(f"Moved the earlier {name} to {self.aside}, as it may hold work of yours.")
            else:
                path.rename(target)
        source.rmdir()


def _place_aside(path: Path) -> Path:
    places = (path.with_name(f"{path.stem}.kept-{number}{path.suffix}") for number in itertools.count(1))
    return next(place for place in places if not place.exists())


def _has_checksum(path: Path, checksum: str) -> bool:
    return path.is_file() and not path.is_symlink() and _sha256(path) == checksum


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
