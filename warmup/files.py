"""Reads text as editors and spreadsheets save it, and writes a file whole or not at all."""

import io
import json
import os
import stat
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO


def open_text(path: str | os.PathLike[str], max_bytes: int, kind: str) -> TextIO:
    """A file or a pipe in UTF-8, UTF-16 or UTF-32, with plain newlines and no byte order mark."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{path} exceeds {kind}'s limit of {max_bytes >> 20} MiB")
    # The numbers that are read are ASCII, so a title or a note in some legacy encoding does no harm.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace")


def check_replaceable(path: str | os.PathLike[str], kind: str, is_kind: Callable[[Path], bool], force: bool) -> None:
    """Refuses to write over anything but an empty file or one of the same kind, unless forced."""
    named = Path(path).expanduser()
    _check_is_plain_file(named)
    if force or not named.exists():
        return
    if named.stat().st_size and not is_kind(named):
        raise FileExistsError(f"{path} exists and is not {kind}: choose another name, or pass --force")
    if not os.access(named, os.W_OK):
        raise PermissionError(f"{path} is read-only: choose another name, or pass --force")


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Readers see the old contents or the new, whatever goes wrong. It keeps its mode and, if it may, its owner."""
    named = Path(path).expanduser()
    _check_is_plain_file(named)
    target = Path(os.path.realpath(named))  # a link keeps pointing at the file
    draft = target.with_name(f"{target.name[:50]}.{uuid.uuid4().hex}.tmp")
    try:
        try:
            with draft.open("xb") as file:
                with suppress(FileNotFoundError):
                    _copy_access(target.stat(), file.fileno())
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, owner, group)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _check_is_plain_file(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise ValueError(f"cannot write {str(path)!r}: it is a folder or a device, not a file")
    for descriptor in (1, 2):  # as /dev/stdout is, when the shell has sent that to a file
        with suppress(OSError):  # it may be closed
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                raise ValueError(f"cannot write {str(path)!r}: this program's output goes there, and would be lost")
