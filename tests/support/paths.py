import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
TRACES = Path(os.environ.get("DSA_TRACES", DATA / "traces"))  # public traces, which are not shipped
