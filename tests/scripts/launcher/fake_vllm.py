"""Stands in for the `vllm` command. It refuses options that its release lacks, and listens only on the loopback."""

import json
import os
import signal
import sys
import time
from pathlib import Path

SHARED = (
    "--host --port --block-size --dtype --max-model-len --max-num-batched-tokens --max-num-seqs --seed "
    "--gpu-memory-utilization --tensor-parallel-size --pipeline-parallel-size --distributed-executor-backend "
    "--trust-remote-code --enable-chunked-prefill --enable-expert-parallel --quantization --hf-overrides --api-key"
)
FORK = "--max-num-prefill-seqs --max-seq-len-to-capture --disable-log-requests --use-padding-aware-scheduling"
RELEASES = {
    "current": f"{SHARED} --max-cudagraph-capture-size",
    "minimal": SHARED,
    "fork": f"{SHARED} {FORK}",
    "late fork": f"{SHARED} {FORK} --max-num-mixed-seqs",
}


def print_help(release, request):
    options = RELEASES[release].split()
    if "fork" in release and request == "--help=all":
        options = [option for option in options if "all" in option]
    elif "fork" not in release and request == "--help":
        options = []
    print("usage: vllm serve [model_tag] [options]")
    for option in options:
        print(f"  {option} VALUE\n{'':24}Unlike the removed\n{'':24}--disable-log-requests, this works.")


def serve_health(port):
    from http.server import BaseHTTPRequestHandler
    from socketserver import TCPServer

    class Health(BaseHTTPRequestHandler):
        asked = 0

        def do_GET(self):
            Health.asked += 1
            warm = Health.asked > 1
            if warm and behaviour == "warm":
                Path(os.environ["PT_HPU_RECIPE_CACHE_CONFIG"].split(",")[0], "1.recipe").write_text("compiled")
            self.send_response(200 if warm and self.path == "/health" else 503)
            self.end_headers()

    TCPServer.allow_reuse_address = True
    TCPServer(("127.0.0.1", port), Health).serve_forever()


def on_signal(number, _):
    record.with_name("signal").write_text(str(number))
    os._exit(40)


if __name__ == "__main__":
    release, arguments = os.environ["FAKE_RELEASE"], sys.argv[1:]
    if arguments[-1].startswith("--help"):
        print_help(release, arguments[-1])
        sys.exit()
    if unknown := [word for word in arguments if word.startswith("--") and word not in RELEASES[release].split()]:
        sys.exit(f"unrecognized arguments: {unknown}")
    record, behaviour = Path(os.environ["FAKE_RECORD"]), os.environ.get("FAKE_BEHAVIOUR", "warm")
    signal.signal(signal.SIGTERM, on_signal)
    draft = record.with_suffix(".tmp")
    draft.write_text(json.dumps({"pid": os.getpid(), "arguments": arguments, "environ": dict(os.environ)}))
    draft.replace(record)
    if behaviour == "crash":
        sys.exit(7)
    if behaviour == "hang":
        time.sleep(60)
    else:
        serve_health(int(arguments[arguments.index("--port") + 1]))
