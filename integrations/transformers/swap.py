"""Swaps the `forward` of a model's indexer modules. Their weights, names and hooks stay as they are."""

import inspect
import sys
from typing import Any, TypeVar

import torch

from dsa_indexer.integrations.transformers import forwards
from dsa_indexer.integrations.transformers.forwards import Forward
from dsa_indexer.integrations.transformers.selector import Selector

Model = TypeVar("Model", bound=torch.nn.Module)

OLDEST_RELEASE = (5, 17)
MODELS = "DeepseekV32ForCausalLM, GlmMoeDsaForCausalLM or DeepseekV4ForCausalLM"
# Under a `device_map`, accelerate's wrapper is a module's `forward`, and calls the first of these.
FORWARD_NAMES = ("_old_forward", "forward")


def enable(model: Model, *, backend: str = "auto", **config_overrides: Any) -> Model:
    """Makes `model` select its keys with dsa-indexer, in place, and returns it. A second call replaces the first.

    Args:
        model: a DeepSeek V3.2, GLM-5 or DeepSeek V4 model of transformers, or a module that holds one.
        backend: as for `Indexer`.
        config_overrides: fields of `IndexerConfig`. Without `cache_dtype`, scoring keeps the model's precision.
    """
    kinds = {module: forwards.kind_of(module) for module in _modules(model)}
    indexers = {module: kind for module, kind in kinds.items() if kind is not None}
    if not indexers:
        raise ValueError(
            f"model must be transformers' own {MODELS}, with a layer that has an indexer; got {type(model).__name__}"
        )
    _check_release()
    geometries = [kind.geometry(module) for module, kind in indexers.items()]
    if any(geometry != geometries[0] for geometry in geometries):
        raise ValueError(f"model must hold indexers of one geometry, got {geometries}: enable each part by itself")
    selector = Selector(geometries[0], backend, config_overrides)
    swapped = [_Swapped(module, _forward_of(module), selector, layer) for layer, module in enumerate(indexers)]
    for each in swapped:
        each.describe()  # builds what will run, so that a refusal comes now and leaves the model as it was
    disable(model)
    for each in swapped:
        each.install()
    return model


def disable(model: Model) -> Model:
    """Gives `model` its stock indexer back, if it was swapped, and returns it."""
    for module in _modules(model):
        for name in FORWARD_NAMES:
            if isinstance(swapped := vars(module).get(name), _Swapped):
                swapped.uninstall(name)
    return model


class _Swapped:
    """Stands as one module's `forward`. A class, not a closure, so that a copied model gets a copy of it."""

    def __init__(self, module: torch.nn.Module, forward: Forward, selector: Selector, layer: int) -> None:
        self._module, self._forward, self._selector, self._layer = module, forward, selector, layer
        self._replaced: Any = None

    @torch.compiler.disable  # a step is planned on the host
    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._forward(self._module, forwards.Call(self._selector, self._layer), *args, **kwargs)

    def describe(self) -> str:
        return f"dsa-indexer: {self._selector.describe(*forwards.placement(self._module))}"

    def install(self) -> None:
        attributes = vars(self._module)
        name = FORWARD_NAMES[0] if FORWARD_NAMES[0] in attributes else "forward"
        self._replaced = attributes.get(name)
        attributes.update({name: self, "extra_repr": self.describe})

    def uninstall(self, name: str) -> None:
        attributes = vars(self._module)
        del attributes["extra_repr"], attributes[name]
        if self._replaced is not None or name != "forward":
            attributes[name] = self._replaced or type(self._module).forward.__get__(self._module)


def _modules(model: Any) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, such as {MODELS}; got {type(model).__name__}")
    return list(model.modules())


def _release() -> str:
    return sys.modules["transformers"].__version__


def _check_release() -> None:
    if tuple(int(part) for part in _release().split(".")[:2]) < OLDEST_RELEASE:
        raise RuntimeError(f"transformers must be {'.'.join(map(str, OLDEST_RELEASE))} or later, got {_release()}")


def _forward_of(module: torch.nn.Module) -> Forward:
    """Releases differ in how they tell an indexer what each token sees, and its signature shows which way."""
    known = forwards.KINDS[type(module).__name__].forwards
    names = " ".join(list(inspect.signature(type(module).forward).parameters)[1:])
    if names not in known:
        raise RuntimeError(
            f"{type(module).__name__}.forward of transformers {_release()} takes ({names}), which this release of "
            f"dsa-indexer does not know; it knows ({'), ('.join(known)})"
        )
    return known[names]
