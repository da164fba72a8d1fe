"""Imports run one way: common, then the back ends and warmup, then integrations, then scripts."""

import ast
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = {
    "common": set(),
    "hpu_indexer": {"common"},
    "cuda_indexer": {"common"},
    "warmup": {"common"},
    "integrations": {"common", "hpu_indexer", "cuda_indexer", "warmup"},
    "scripts": {"common", "hpu_indexer", "cuda_indexer", "warmup", "integrations"},
}
DISPATCH, BACK_ENDS = "common/dispatch.py", {"hpu_indexer", "cuda_indexer"}
# Optional packages, and where they may be imported as a module loads. Elsewhere they wait for a function's call.
AT_LOAD = {
    "triton": "cuda_indexer/",
    "cuda": "cuda_indexer/hopper/",
    "vllm": "integrations/vllm/",
    "vllm_gaudi": "integrations/vllm/",
    "habana_frameworks": None,
    "huggingface_hub": None,
    "matplotlib": None,
    "transformers": None,
}
GAUDI = "hpu_indexer/gaudi.py"


def packages():
    """Each folder's import name, as setup.py has it."""
    assignments = (node for node in ast.parse((ROOT / "setup.py").read_text()).body if isinstance(node, ast.Assign))
    folders = next(node.value for node in assignments if node.targets[0].id == "FOLDERS")
    return {folder: name for name, folder in ast.literal_eval(folders).items()}


PACKAGES = packages()


def imports(node, package, lazy=False):
    """Every dotted name imported under `node`, and whether that waits for a function's call."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, lazy) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{module}.{alias.name}", lazy) for alias in node.names)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
        name = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
        if isinstance(name, ast.Constant):
            yield name.value, lazy
    for child in ast.iter_child_nodes(node):
        yield from imports(child, package, lazy or isinstance(node, (ast.FunctionDef, ast.Lambda)))


def folder_of(name):
    owners = [folder for folder, package in PACKAGES.items() if f"{name}.".startswith(f"{package}.")]
    return max(owners, key=lambda folder: len(PACKAGES[folder]), default=None)


def faults(path, source):
    folder, *inner, _ = path.split("/")
    for name, lazy in imports(ast.parse(source), ".".join((PACKAGES[folder], *inner))):
        top, target = name.partition(".")[0], folder_of(name)
        if target is not None:
            allowed = target in {folder, *LAYERS[folder]} or (path == DISPATCH and lazy and target in BACK_ENDS)
        elif top in AT_LOAD:
            allowed = lazy or (AT_LOAD[top] is not None and path.startswith(AT_LOAD[top]))
            allowed &= top != "habana_frameworks" or path == GAUDI
        else:
            allowed = top not in {*PACKAGES, "tests"}  # a folder's own name imports in a checkout alone
        if not allowed:
            yield f"{path} imports {name}"


@pytest.mark.parametrize("folder", PACKAGES)
def test_imports_keep_their_direction(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    assert [fault for file in files for fault in faults(file.relative_to(ROOT).as_posix(), file.read_text())] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("common/planning/plan.py", "def f():\n from dsa_indexer.hpu import gaudi"),
        (DISPATCH, "from dsa_indexer import cuda"),
        (DISPATCH, "def f():\n import dsa_indexer.warmup"),
        ("hpu_indexer/indexer/layer.py", "from ...cuda.triton.jit import kernel"),
        ("warmup/run.py", "importlib.import_module(f'dsa_indexer.scripts.{name}')"),
        ("integrations/vllm/adapter.py", "from dsa_indexer.scripts.support.verify import require"),
        ("hpu_indexer/indexer/layer.py", "def f():\n import habana_frameworks.torch"),
        (GAUDI, "import habana_frameworks"),
        ("scripts/cli.py", "import triton"),
        ("scripts/cli.py", "from common import checks"),
    ],
)
def test_a_wrong_import_is_found(path, source):
    assert len(list(faults(path, source))) == 1
