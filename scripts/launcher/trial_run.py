"""Runs a server until its warmup is over, then stops it."""

import contextlib
import ctypes
import http.client
import os
import signal
import ssl
import subprocess
import time
from collections.abc import Iterator
from types import FrameType

from dsa_indexer.checks import Unavailable
from dsa_indexer.scripts.launcher.launch import Launch

POLL_SECONDS, REPLY_SECONDS, SHUTDOWN_SECONDS = 0.2, 5, 120
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PR_SET_PDEATHSIG = 1


class Stopped(BaseException):
    """A signal ended the run. Like `KeyboardInterrupt`, it is no error."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


def run_until_ready(launch: Launch, host: str, port: int, tls: bool) -> None:
    """vLLM answers /health only once every bucket has been warmed."""
    launch.announce()
    with _stop_signals_raise():
        server = subprocess.Popen(
            launch.command,
            env=launch.variables.merged,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_end_with_parent,
        )
        try:
            while not _is_healthy(host, port, tls):
                if server.poll() is not None:
                    raise Unavailable(
                        f"the server exited with status {server.returncode} before it was warm. "
                        "What it compiled is kept: run again to resume"
                    )
                time.sleep(POLL_SECONDS)
        finally:
            _stop(server)


def _is_healthy(host: str, port: int, tls: bool) -> bool:
    connection = http.client.HTTPConnection(host, port, timeout=REPLY_SECONDS)
    if tls:
        # The certificate names the public host, and this is our own child on the loopback.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=REPLY_SECONDS, context=context)
    with contextlib.closing(connection):
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False


def _stop(server: "subprocess.Popen[bytes]") -> None:
    try:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(SHUTDOWN_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # a worker left behind would hold its card
        server.wait()


def _end_with_parent() -> None:
    """Even when this process is killed outright."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))


@contextlib.contextmanager
def _stop_signals_raise() -> Iterator[None]:
    def stop(number: int, _: FrameType | None) -> None:
        raise Stopped(number)

    heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    previous = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
