"""What the scripts tell the operator. It goes to stderr, so that a dry run's stdout is a shell script."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Console:
    dry_run: bool

    def notice(self, message: str) -> None:
        print(f"notice: {message}", file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        print(f"warning: {message}", file=sys.stderr, flush=True)

    def no_effect(self, letter: str, reason: str) -> None:
        self.warn(f"-{letter} has no effect: {reason}")

    def obstacle(self, message: str) -> None:
        """Something about this machine that stops a launch. A dry run may be meant for another, and goes on."""
        if not self.dry_run:
            raise ValueError(message)
        self.warn(f"a launch here would stop: {message}")
