"""`habana_frameworks` as bridge 1.19.0 defines it, as far as the back end uses it, running on the CPU."""

import contextlib
import functools
import importlib.util
import sys
import types
from unittest import mock

import pytest
import torch

from dsa_indexer.hpu import gaudi
from tests.support.gaudi.card import Card
from tests.support.gaudi.eager_rules import runs_eagerly
from tests.support.gaudi.fused_sdpa import FusedSDPA
from tests.support.gaudi.kernels import gaudi_kernels
from tests.support.gaudi.watching import around_indexer_calls

MODES = ("lazy", "compile")
ROOT = "habana_frameworks"


@contextlib.contextmanager
def gaudi_stand_in(chip="GAUDI3", mode="lazy", cards=1):
    """Within this, an hpu indexer on the CPU takes the paths it takes on a card. Yields the `Card`.

    Make and use the indexer inside. Only the operators of its own calls count as compilations.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, got {mode!r}")
    if ROOT in sys.modules or importlib.util.find_spec(ROOT) is not None:
        pytest.skip(f"{ROOT} is here already")
    card = Card(lazy=mode == "lazy")
    modules = _modules(card, chip, cards)
    _register_compile_backend()
    sys.modules.update(modules)
    try:
        with (
            gaudi_kernels(chip),
            mock.patch.object(gaudi, "drives", lambda device: device.type == "cpu"),
            mock.patch.object(gaudi, "current_device", return_value=torch.device("cpu")),
            around_indexer_calls(lambda *_: card),
        ):
            yield card
    finally:
        for name in modules:
            del sys.modules[name]


def _modules(card, chip, cards):
    def synchronize():
        card.launch()

    hpu = {
        "is_available": lambda: cards > 0,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: chip if cards else "",
        "synchronize": synchronize,
        "memory_allocated": card.memory_allocated,
        "max_memory_allocated": card.max_memory_allocated,
        "reset_peak_memory_stats": card.reset_peak_memory_stats,
    }
    if card.lazy:  # the bridge imports its graphs in no other mode
        hpu["wrap_in_hpu_graph"] = card.wrap_in_hpu_graph
        hpu["is_current_stream_capturing"] = lambda: card.capturing
    contents = {
        ROOT: {"card": card},
        f"{ROOT}.torch": {},
        f"{ROOT}.torch.core": {"mark_step": card.mark_step},
        f"{ROOT}.torch.hpu": hpu,
        f"{ROOT}.torch.hpu.metrics": {"metric_global": lambda name: {"graph_compilation": card}.get(name)},
        f"{ROOT}.torch.hpex": {},
        f"{ROOT}.torch.hpex.kernels": {"FusedSDPA": FusedSDPA},
        f"{ROOT}.torch.internal": {},
        f"{ROOT}.torch.internal.bridge_config": {"env_setting": card.env_setting},
        f"{ROOT}.torch.utils": {},
        f"{ROOT}.torch.utils.internal": {"is_lazy": lambda: card.lazy},
    }
    modules = {name: types.ModuleType(name) for name in contents}
    for name, module in modules.items():
        vars(module).update(contents[name], __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules


@functools.cache
def _register_compile_backend():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def count(graph, example_inputs):
        card = sys.modules[ROOT].card
        if card.lazy:
            raise RuntimeError("hpu_backend needs PT_HPU_LAZY_MODE=0")
        card.backend_compilations += 1
        for node in graph.graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload):
                name = node.target.overloadpacket.__name__
                if runs_eagerly(name, torch.fx.map_arg(node.args, lambda source: source.meta.get("val"))):
                    raise AssertionError(f"hpu_backend would run {name} eagerly, between recipes")
        return make_boxed_func(graph.forward)

    # Like the bridge's, it functionalises the graph through AOTAutograd.
    backend = aot_autograd(fw_compiler=count, keep_inference_input_mutations=True)
    torch._dynamo.register_backend(backend, name="hpu_backend")
