"""A command with its environment, ready to be printed or to replace this process."""

import os
import shlex
import signal
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from dsa_indexer.scripts.cli import EXIT_BAD_INPUT, EXIT_INTERRUPTED
from dsa_indexer.scripts.launcher.extra_args import without_secrets
from dsa_indexer.scripts.launcher.variables import Variables


class Launch(NamedTuple):
    variables: Variables
    command: list[str]

    def script(self, hide_secrets: bool = False) -> str:
        """Shell text that does the same."""
        lines = _exports(self.variables.added)
        if self.variables.kept:
            lines += ["# already set, and left alone", *_exports(self.variables.kept)]
        return "\n".join([*lines, shlex.join(without_secrets(self.command) if hide_secrets else self.command)])

    def announce(self) -> None:
        print(self.script(hide_secrets=True), file=sys.stderr, flush=True)

    def replace_process(self) -> NoReturn:
        """The command keeps this process's ID, so it gets every signal and its exit status is the script's."""
        self.announce()
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(self.command[0], self.command, self.variables.merged)


def exit_status(program: str, work: Callable[[], int]) -> int:
    try:
        return work()
    except (OSError, RuntimeError, ValueError) as error:
        print(f"{program}: error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in sorted(variables.items())]
