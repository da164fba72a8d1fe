from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
TRACES = ROOT.parent / "shared" / "data" / "traces"
