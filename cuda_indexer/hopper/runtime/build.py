"""Describes an operation's build. Whatever its kernels share with their launches is defined once, on one side.

Constants and argument structs are defined in the operation's `launch.py`, from which its `launch.cuh` is generated.
The layout of shared memory is defined in C++, and its size is read from the binary.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from struct import Struct
from typing import Annotated, Any, NamedTuple, get_type_hints

SOURCES = Path(__file__).parents[1]  # every #include starts here
MOST_SHARED_BYTES = 227 << 10

# A field of an argument struct is annotated with its C++ type: one of these, or `Annotated[int, "const float*"]`.
# Launches fill the structs by position, since keywords add measurably to a layer's host time.
Int32 = Annotated[int, "int"]
Int64 = Annotated[int, "int64_t"]
TensorMap = Annotated[bytes, "TensorMap"]  # from `Launcher.swizzled_map`; it must come first, for its alignment
_STRUCT_CODES = {"int": "i", "int64_t": "q", "TensorMap": "128s"}


class Grid(NamedTuple):
    clusters: int
    blocks: int  # in a cluster
    threads: int  # in a block
    more_shared_bytes: int = 0  # past the kernel's own layout


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    arguments: type[tuple[Any, ...]]  # a NamedTuple, which the kernel takes as one struct
    full_carveout: bool = False  # whether the L1 cache should yield all that it can to shared memory

    @functools.cached_property
    def layout(self) -> Struct:
        """Native alignment is the compiler's too, and the struct is padded as it does."""
        types = _fields(self.arguments).values()
        codes = "".join("P" if each.endswith("*") else _STRUCT_CODES[each] for each in types)
        return Struct(f"{codes}{-Struct(codes).size % (64 if 'TensorMap' in types else 8)}x")


@dataclass(frozen=True, eq=False)
class Build:
    """One binary, of `<operation>/<operation>.cu`. Make each once, since it is loaded by identity."""

    operation: str  # names its folder and its C++ namespace
    constants: Mapping[str, float]
    kernels: tuple[Kernel, ...]

    @property
    def main_file(self) -> Path:
        return SOURCES / self.operation / f"{self.operation}.cu"

    def sources(self) -> list[Path]:
        """Every file that it may include, but for the generated one."""
        return sorted(path for folder in ("include", self.operation) for path in (SOURCES / folder).rglob("*.cu*"))

    def header(self) -> str:
        lines = ["#pragma once", '#include "include/ptx/base.cuh"', f"namespace {self.operation} {{"]
        lines += [f"constexpr auto {name} = {_literal(value)};" for name, value in self.constants.items()]
        for arguments, size in {kernel.arguments: kernel.layout.size for kernel in self.kernels}.items():
            members = " ".join(f"{kind} {name};" for name, kind in _fields(arguments).items())
            lines.append(f"struct {arguments.__name__} {{ {members} }};")
            lines.append(f"static_assert(sizeof({arguments.__name__}) == {size});")
        return "\n".join([*lines, "}", ""])

    def write_header(self, folder: Path) -> None:
        """Afterwards, `folder` belongs on the include path."""
        (folder / self.operation).mkdir()
        (folder / self.operation / "launch.cuh").write_text(self.header())


def shared_bytes(binary: bytes, kernel: Kernel) -> int:
    """What the kernel's EXPORT_SHARED_SIZE left in the binary, or 0 for a kernel without shared memory."""
    before, label, _ = binary.partition(f"shared bytes of {kernel.name}\0".encode())
    return int.from_bytes(before[-4:], "little") if label else 0


def _fields(arguments: Any) -> dict[str, str]:
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(arguments, include_extras=True).items()}


def _literal(value: float) -> str:
    return f"{value}f" if isinstance(value, float) else str(int(value))
