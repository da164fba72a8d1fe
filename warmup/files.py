"""Writes a file whole or not at all."""

import os
import uuid
from pathlib import Path


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Readers see the old contents or the new, whatever goes wrong."""
    named = Path(path).expanduser()
    if named.exists() and not named.is_file():
        raise ValueError(f"cannot write {os.fspath(path)!r}: it is a folder or a device, not a file")
    target = named.resolve()  # a link keeps pointing at the file
    draft = target.with_name(f"{target.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
