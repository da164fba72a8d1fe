import re
from pathlib import Path

import torch


def test_the_readmes_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    indices = names["indices"].cpu()
    assert (indices[:41].diff() > 0).all()
    assert (indices[41:] == -1).all()
    assert torch.equal(names["slots"].cpu()[40], indices[40] + 32 * 128)
