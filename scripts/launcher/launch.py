"""A command with its environment, ready to be printed or to replace this process."""

import os
import shlex
import signal
import sys
from typing import NamedTuple, NoReturn

from dsa_indexer.scripts.launcher.secrets import shell_text
from dsa_indexer.scripts.launcher.variables import Variables


class Launch(NamedTuple):
    variables: Variables
    command: list[str]

    def script(self) -> str:
        """Shell text that does the same."""
        lines = _exports(self.variables.added)
        if self.variables.kept:
            lines += ["# already set, and left alone", *_exports(self.variables.kept)]
        return "\n".join([*lines, shell_text(self.command)])

    def announce(self) -> None:
        print(self.script(), file=sys.stderr, flush=True)

    def replace_process(self) -> NoReturn:
        """The command keeps this process's ID, so it gets every signal and its exit status is the script's."""
        self.announce()
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(self.command[0], self.command, self.variables.merged)


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in sorted(variables.items())]
