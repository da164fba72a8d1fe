"""One engine's process. It starts and checks the engine, waits for its turn, and then times it."""

import json
import os
import sys
from pathlib import Path

from dsa_indexer.scripts.bench.engine.trials import Trials, engine_settings
from dsa_indexer.scripts.support.failures import exit_status
from dsa_indexer.scripts.support.random_model import RandomModel


def serve(descriptor: int, folder: Path, model: RandomModel, settings: dict[str, object]) -> int:
    """Writes each of the two reports to `descriptor`, as a line of JSON. A line on stdin gives it its turn."""
    os.set_inheritable(descriptor, False)  # so that the parent reads its end as soon as this process dies
    with open(descriptor, "w") as reports:
        trials = Trials(model.start(folder, **{**engine_settings(model), **settings}))
        print(json.dumps(trials.check()), file=reports, flush=True)
        if sys.stdin.readline():
            print(json.dumps(trials.measure()), file=reports, flush=True)
    return 0


if __name__ == "__main__":
    descriptor, folder, model, settings = json.loads(sys.argv[1])
    sys.exit(exit_status("engine", lambda: serve(descriptor, Path(folder), RandomModel(*model), settings)))
