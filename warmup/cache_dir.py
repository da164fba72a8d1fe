"""A folder of compiled graphs, and the manifests that say what it was filled for. Only damaged files are deleted."""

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

from dsa_indexer.warmup.compiled_files import INDUCTOR_FOLDER, TRITON_FOLDER, damaged, discard, sizes_in
from dsa_indexer.warmup.files import replace_file

FORMAT, FORMAT_VERSION = "dsa-indexer warmup manifest", 1
OWN_PREFIX = "dsa-indexer."
INDUCTOR_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
RECIPE_CACHE_MB = 40960
LEAST_FREE_BYTES = 1 << 20
MAX_MANIFEST_BYTES = 64 << 20

Entry = dict[str, Any]
"""One filling: its `facts`, whether it is `complete`, and the count, `paths` and `sizes` of its `files`."""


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
        return set(sizes_in(self.directory))

    def staleness(self, facts: Mapping[str, Any], part: str) -> list[str]:
        """Why a process with these facts would have to compile; empty if it would not."""
        entries = self._read(part)
        if not entries:
            return [f"manifest: {self.manifest_path(part)} does not exist"]
        wanted, sizes = _flatten(facts), sizes_in(self.directory)
        lines = min((_differences(entry, wanted, set(sizes)) for entry in reversed(entries)), key=len)
        if broken := damaged(self.directory, sizes, _recorded_sizes(entries)):
            lines.append(f"files: the cache has {len(broken)} cut short, such as {broken[0]}")
        return lines

    @contextmanager
    def filling(self, facts: Mapping[str, Any], part: str) -> Iterator[None]:
        """Holds the folder while its body compiles, and records the facts as complete if that ends well."""
        wanted = _flatten(facts)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with self._lock():
                entries = self._read_or_set_aside(part)
                self._repair(entries)
                entry = next((entry for entry in entries if entry["facts"] == wanted), None)
                if entry is None:
                    entries.append(entry := {"facts": wanted, "complete": False, "files": 0})
                    self._write(part, entries)
                elif not entry["complete"]:
                    self._notify(f"Resuming an unfinished run: what it compiled in {self.directory} is kept.")
                yield
                if self._is_full():  # a compiler may give up on its cache without a word
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                sizes = dict(sorted(sizes_in(self.directory).items()))
                for other in entries:  # a file that was compiled again may have another size
                    other.pop("sizes", None)
                entry.update(complete=True, files=len(sizes), paths=list(sizes), sizes=list(sizes.values()))
                self._write(part, entries)
        except Exception as error:
            # Compilers wrap the error in their own, so the disk itself is asked too.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or self._is_full():
                raise OSError(
                    f"the disk that holds {self.directory} is full. What was compiled is kept: "
                    "free some space and run again to resume"
                ) from error
            raise

    def _repair(self, entries: list[Entry]) -> None:
        sizes = sizes_in(self.directory)
        broken = damaged(self.directory, sizes, _recorded_sizes(entries))
        if broken:
            self._notify(f"Files in {self.directory} are cut short, and will be compiled again: {len(broken)}.")
        kernels = {Path(name).parent for name in sizes if Path(name).parent.parent == Path(TRITON_FOLDER)}
        lost = [name for entry in entries for name in entry.get("paths", ()) if name not in sizes]
        discard(self.directory, [*broken, *(name for name in lost if Path(name).parent in kernels)])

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
    lists = ((entry.get("paths", []), str), (entry.get("sizes", []), int))
    return all(isinstance(items, list) and all(isinstance(item, kind) for item in items) for items, kind in lists)


def _recorded_sizes(entries: list[Entry]) -> dict[str, int]:
    """Those of the last whole run."""
    last = next((entry for entry in entries if "sizes" in entry), {})
    return dict(zip(last.get("paths", ()), last.get("sizes", ()), strict=False))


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
