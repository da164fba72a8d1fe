"""A folder of compiled graphs, and the manifests that say what it was filled for. Nothing in it is ever deleted."""

import errno
import fcntl
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dsa_indexer.warmup.files import replace_file

FORMAT, FORMAT_VERSION = "dsa-indexer warmup manifest", 1
OWN_PREFIX = "dsa-indexer."
INDUCTOR_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
RECIPE_CACHE_MB = 40960
RECIPE_SUFFIXES = (".recipe", ".metadata")
TRITON_FOLDER, INDUCTOR_FOLDER = "triton", "inductor"
LEAST_FREE_BYTES = 1 << 20
MAX_MANIFEST_BYTES = 64 << 20

Entry = dict[str, Any]
"""One filling: its `facts`, whether it is `complete`, and the count and `paths` of the compilers' `files` by then."""


class DamagedManifest(ValueError):
    pass


def cache_environment(directory: str | os.PathLike[str]) -> dict[str, str]:
    """The variables that send each compiler's output to the folder. A process needs them before it compiles."""
    path = Path(directory).expanduser().absolute()
    if "," in str(path):
        raise ValueError(
            f"a cache folder's path must have no comma, which Gaudi reads as a separator; got {str(path)!r}"
        )
    environment = {
        "PT_HPU_RECIPE_CACHE_CONFIG": f"{path},false,{RECIPE_CACHE_MB}",  # false: never wiped at start
        "TRITON_CACHE_DIR": str(path / TRITON_FOLDER),
    }
    if not re.search(r"""[\s'"\\]""", str(path)):  # Inductor splits its compiler's command line at these
        environment[INDUCTOR_VARIABLE] = str(path / INDUCTOR_FOLDER)
    return environment


class WarmupCache:
    """Each `part`, such as the indexer or a whole server, has a manifest with an entry for every set of facts."""

    def __init__(self, directory: str | os.PathLike[str], notify: Callable[[str], None] | None = None) -> None:
        if not os.fspath(directory):
            raise ValueError("a cache folder must be named, got an empty string")
        self.directory = Path(directory).expanduser().absolute()
        self._notify = notify or (lambda message: print(message, file=sys.stderr, flush=True))

    def manifest_path(self, part: str) -> Path:
        return self.directory / f"{OWN_PREFIX}{part}.json"

    def compiled_files(self) -> set[str]:
        """By their paths within the folder, which may hold a user's files too. Compilers write only as they compile."""
        recipes = (path for suffix in RECIPE_SUFFIXES for path in self.directory.rglob(f"*{suffix}"))
        others = (
            Path(folder, name)
            for compiler in (TRITON_FOLDER, INDUCTOR_FOLDER)
            for folder, _, names in os.walk(self.directory / compiler)
            for name in names
            if Path(folder).name != "__pycache__" and not name.endswith(".lock")
        )
        return {path.relative_to(self.directory).as_posix() for path in (*recipes, *others)}

    def staleness(self, facts: Mapping[str, Any], part: str) -> list[str]:
        """Why a process with these facts would have to compile; empty if it would not."""
        entries = self._read(part)
        if not entries:
            return [f"manifest: {self.manifest_path(part)} does not exist"]
        wanted, files = _flatten(facts), self.compiled_files()
        return min((_differences(entry, wanted, files) for entry in reversed(entries)), key=len)

    @contextmanager
    def filling(self, facts: Mapping[str, Any], part: str) -> Iterator[None]:
        """Holds the folder while its body compiles, and records the facts as complete if that ends well."""
        wanted = _flatten(facts)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with self._lock():
                entries = self._read_or_set_aside(part)
                entry = next((entry for entry in entries if entry["facts"] == wanted), None)
                if entry is None:
                    entries.append(entry := {"facts": wanted, "complete": False, "files": 0})
                    self._write(part, entries)
                elif not entry["complete"]:
                    self._notify(f"Resuming an unfinished run: what it compiled in {self.directory} is kept.")
                yield
                if self._is_full():  # a compiler may give up on its cache without a word
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                paths = sorted(self.compiled_files())
                entry.update(complete=True, files=len(paths), paths=paths)
                self._write(part, entries)
        except Exception as error:
            # Compilers wrap the error in their own, so the disk itself is asked too.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or self._is_full():
                raise OSError(
                    f"the disk that holds {self.directory} is full. What was compiled is kept: "
                    "free some space and run again to resume"
                ) from error
            raise

    def _is_full(self) -> bool:
        return self.directory.is_dir() and shutil.disk_usage(self.directory).free < LEAST_FREE_BYTES

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """The system lets go of it when a run is killed."""
        with open(self.directory / f"{OWN_PREFIX}lock", "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._notify(f"Another run is filling {self.directory}; waiting for it.")
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _read(self, part: str) -> list[Entry]:
        path = self.manifest_path(part)
        try:
            with open(path, "rb") as file:
                manifest = json.loads(file.read(MAX_MANIFEST_BYTES))
        except FileNotFoundError:
            return []
        except (ValueError, RecursionError) as error:
            raise DamagedManifest(f"{path} is damaged: {error}") from error
        if (
            not isinstance(manifest, dict)
            or manifest.get("format") != FORMAT
            or type(manifest.get("version")) is not int
        ):
            raise DamagedManifest(f"{path} is damaged: it names no format and version")
        if manifest["version"] > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {manifest['version']}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade dsa-indexer, or use another folder"
            )
        entries = manifest.get("entries")
        if not isinstance(entries, list) or not entries or not all(map(_is_entry, entries)):
            raise DamagedManifest(f"{path} is damaged: its entries are not as written")
        return entries

    def _read_or_set_aside(self, part: str) -> list[Entry]:
        try:
            return self._read(part)
        except DamagedManifest as error:
            path, number = self.manifest_path(part), 1
            while (aside := path.with_name(f"{path.name}.damaged-{number}")).exists():
                number += 1
            path.rename(aside)
            self._notify(f"{error}. It is kept as {aside.name}, and so are the compiled files; writing a new one.")
            return []

    def _write(self, part: str, entries: list[Entry]) -> None:
        manifest = {"format": FORMAT, "version": FORMAT_VERSION, "entries": entries}
        replace_file(self.manifest_path(part), f"{json.dumps(manifest, indent=1)}\n".encode())


def _is_entry(entry: Any) -> bool:
    kinds = {"facts": dict, "complete": bool, "files": int}
    if not isinstance(entry, dict) or not all(isinstance(entry.get(name), kind) for name, kind in kinds.items()):
        return False
    return isinstance(paths := entry.get("paths", []), list) and all(isinstance(path, str) for path in paths)


def _flatten(facts: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted names, and values as JSON gives them back."""
    flat = {}
    for name, value in facts.items():
        if isinstance(value, Mapping):
            flat.update(_flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = json.loads(json.dumps(value))
    return flat


def _differences(entry: Entry, wanted: dict[str, Any], files: set[str]) -> list[str]:
    had = entry["facts"]
    lines = [
        f"{name}: the cache has {_brief(had.get(name))}, this needs {_brief(wanted.get(name))}"
        for name in {**wanted, **had}
        if had.get(name) != wanted.get(name)
    ]
    if not entry["complete"]:
        lines.append("complete: the run that was filling it has not finished")
    elif lost := set(entry.get("paths", ())) - files:
        lines.append(f"files: the cache has lost {len(lost)} of its {entry['files']}, such as {min(lost)}")
    elif len(files) < entry["files"]:  # an entry may have no paths
        lines.append(f"files: the cache had {entry['files']} when filled, and now has {len(files)}")
    return lines


def _brief(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 120 else f"{text[:100]}... ({len(value)} long)"
