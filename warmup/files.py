"""Reads text as editors and spreadsheets save it, and writes a file whole or not at all."""

import codecs
import os
import uuid
from contextlib import suppress
from pathlib import Path

BYTE_ORDER_MARKS = {  # UTF-32's comes first, since it begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode_text(data: bytes) -> str:
    """With plain newlines, and no byte order mark."""
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    # Everything that is read is ASCII, so a title or note in some legacy encoding does no harm.
    text = data.decode(encoding, errors="replace")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Readers see the old contents or the new, whatever goes wrong."""
    named = Path(path).expanduser()
    if named.exists() and not named.is_file():
        raise ValueError(f"cannot write {os.fspath(path)!r}: it is a folder or a device, not a file")
    if named.exists() and _is_own_output(named):
        raise ValueError(f"cannot write {os.fspath(path)!r}: this program's output goes there, and would be lost")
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


def _is_own_output(path: Path) -> bool:
    """As /dev/stdout is, when the shell has sent that to a file."""
    for descriptor in (1, 2):
        with suppress(OSError):  # it may be closed
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return False
