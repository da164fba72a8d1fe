"""Chooses Gaudi modules, and the cores and memory next to them, from what `hl-smi` reports."""

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.variables import Variables

VISIBLE, SINGLE = "HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"
BOARD = re.compile(r"HL-([23])\d\d")  # such as HL-225 for Gaudi 2, and HL-325L for Gaudi 3
TOOL_SECONDS = 60
MODULE_ROW = re.compile(r"^ *(\d+) *, *(\d+) *$", re.MULTILINE)
# "0   0-39, 80-119   0": the second range holds the first one's hyperthreads, which are left out.
AFFINITY_ROW = re.compile(r"^ *(\d+)[ \t]+(\d+)-(\d+)(?:, *[\d-]+)*[ \t]+(\d+)[ \t]*$", re.MULTILINE)


class Affinity(NamedTuple):
    first_core: int
    last_core: int
    node: int


def chip_name(environ: Mapping[str, str]) -> str | None:
    lines = _output(environ, "hl-smi", "-Q", "name", "-f", "csv").strip().splitlines()
    return lines[-1].strip() if lines else None


def chip_family(environ: Mapping[str, str]) -> str | None:
    """As `-C` spells it."""
    board = BOARD.match(chip_name(environ) or "")
    return f"gaudi{board[1]}" if board else None


def select_modules(variables: Variables, wanted: Sequence[int], cards: int, console: Console) -> list[str]:
    """Sets the modules' variable, and returns the words that bind a command to their NUMA node, if any."""
    environ = variables.inherited
    preset = environ.get(VISIBLE, "")
    if preset == "all":  # as in Intel's script, this asks for the default
        preset = ""
    visible = [int(module) for module in re.findall(r"\d+", preset)]
    if wanted and visible and not (set(wanted) == set(visible) or (len(wanted) == 1 and wanted[0] in visible)):
        console.no_effect("m", f"{VISIBLE} is already set to {preset!r}, and is left alone")
        wanted = ()
    if len(wanted) == 1 and not variables.for_flag("m", SINGLE, str(wanted[0])):
        wanted = ()
    idle = _idle_modules(environ, wanted or visible, cards, console)
    if preset:
        variables.default(VISIBLE, preset)
    elif len(wanted) > 1 or (idle and not wanted):
        variables.added[VISIBLE] = _listed(wanted or idle)
    return _numa_binding(environ, wanted, console) if wanted else []


def _idle_modules(environ: Mapping[str, str], needed: Sequence[int], cards: int, console: Console) -> list[int]:
    rows = MODULE_ROW.findall(_output(environ, "hl-smi", "-Q", "index,module_id", "-f", "csv"))
    if not rows:
        console.notice("hl-smi is missing or lists no card, so the modules are not checked")
        return []
    if not shutil.which("lsof", path=environ.get("PATH")):
        console.notice("lsof is missing, so every module is taken to be idle")
    idle = sorted(
        int(module) for index, module in rows if not _output(environ, "lsof", f"/dev/accel/accel_controlD{index}")
    )
    if missing := [module for module in needed if module not in idle]:
        console.obstacle(f"module {_listed(missing)} is busy or absent; the idle ones are {_listed(idle) or 'none'}")
    elif len(needed or idle) < cards <= len(rows):  # more cards than the machine has are spread over several
        console.obstacle(f"{cards} cards are needed, and the modules to hand are {_listed(needed or idle) or 'none'}")
    return idle


def _numa_binding(environ: Mapping[str, str], modules: Sequence[int], console: Console) -> list[str]:
    """A node's cores are shared evenly among its cards, so that servers on other cards keep theirs."""
    rows = AFFINITY_ROW.findall(_output(environ, "hl-smi", "topo", "-c", "-N"))
    affinities = {int(module): Affinity(*map(int, rest)) for module, *rest in rows}
    if not all(module in affinities for module in modules):
        console.notice("no NUMA binding: hl-smi gave no cores for the modules of -m")
        return []
    home = affinities[modules[0]]
    neighbours = sorted(module for module, affinity in affinities.items() if affinity == home)
    share = (home.last_core - home.first_core + 1) // len(neighbours)
    if not set(modules) <= set(neighbours):
        console.notice("no NUMA binding: the modules of -m are on different nodes")
    elif share < 1:
        console.notice(f"no NUMA binding: node {home.node} has fewer cores than cards")
    elif not console.dry_run and not shutil.which("numactl", path=environ.get("PATH")):
        console.warn("no NUMA binding: numactl is not installed")
    else:
        starts = [home.first_core + share * neighbours.index(module) for module in modules]
        return ["numactl", "-C", ",".join(f"{start}-{start + share - 1}" for start in starts), "-p", str(home.node)]
    return []


def _listed(modules: Sequence[int]) -> str:
    return ",".join(map(str, modules))


def _output(environ: Mapping[str, str], *command: str) -> str:
    """Empty if the tool is missing or fails."""
    try:
        result = subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TOOL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout if result.returncode == 0 else ""
