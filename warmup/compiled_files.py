"""The files that compilers keep in a cache folder, and which of them a killed run left unfinished."""

import os
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

RECIPE_SUFFIXES = (".recipe", ".metadata")
TRITON_FOLDER, INDUCTOR_FOLDER = "triton", "inductor"
LINKED_SUFFIXES = (".so", ".o")  # compilers write these in place, and most others by renaming
NEVER_EMPTY = (*RECIPE_SUFFIXES, ".cubin", ".json", ".cpp", ".gch", ".pch")
ELF_HEADER = struct.Struct("<4s36xQ10xHH2x")  # the magic; then the section table's offset, entry size and entries


def sizes_in(directory: Path) -> dict[str, int]:
    """By their paths within the folder, which may hold a user's files too. Compilers write only as they compile."""
    recipes = (path for suffix in RECIPE_SUFFIXES for path in directory.rglob(f"*{suffix}"))
    others = (
        Path(folder, name)
        for compiler in (TRITON_FOLDER, INDUCTOR_FOLDER)
        for folder, _, names in os.walk(directory / compiler)
        for name in names
        if Path(folder).name != "__pycache__" and not name.endswith(".lock")
    )
    sizes = {}
    for path in (*recipes, *others):
        with suppress(FileNotFoundError):  # a running server's temporary
            sizes[path.relative_to(directory).as_posix()] = path.stat().st_size
    return sizes


def damaged(directory: Path, sizes: Mapping[str, int], recorded: Mapping[str, int]) -> list[str]:
    """Files that a compiler would take for finished, and fail on. `recorded` has their sizes after a whole run."""
    return sorted(
        name
        for name, size in sizes.items()
        if size < recorded.get(name, 0)
        or (not size and name.endswith(NEVER_EMPTY))
        or (name.endswith(LINKED_SUFFIXES) and not _is_whole_elf(directory / name, size))
    )


def discard(directory: Path, names: Iterable[str]) -> None:
    """Makes the compilers write these files again. One that was found may be missing already."""
    for path in (directory / name for name in names):
        path.unlink(missing_ok=True)
        if path.suffix in RECIPE_SUFFIXES:  # the bridge reads them as a pair
            for suffix in RECIPE_SUFFIXES:
                path.with_suffix(suffix).unlink(missing_ok=True)
        elif path.parent.parent == directory / TRITON_FOLDER:  # Triton trusts a kernel's list of its files
            for listing in path.parent.glob("__grp__*"):
                listing.unlink(missing_ok=True)


def _is_whole_elf(path: Path, size: int) -> bool:
    with path.open("rb") as file:
        header = file.read(ELF_HEADER.size)
    if len(header) < ELF_HEADER.size:
        return False
    magic, offset, entry_bytes, entries = ELF_HEADER.unpack(header)
    return magic == b"\x7fELF" and offset + entry_bytes * entries <= size
