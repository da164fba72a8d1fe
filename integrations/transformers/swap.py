"""Swaps the `forward` of a model's indexer and attention modules. Their weights, names and hooks stay as they are."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from dsa_indexer.integrations.transformers import attention, deferred, forwards, host
from dsa_indexer.integrations.transformers.forwards import Call, Forward
from dsa_indexer.integrations.transformers.latents import Rooms
from dsa_indexer.integrations.transformers.rotation import Rotations
from dsa_indexer.integrations.transformers.selector import Selector

Model = TypeVar("Model", bound=torch.nn.Module)

OLDEST_RELEASE = (5, 17)
MODELS = "DeepseekV32ForCausalLM, GlmMoeDsaForCausalLM or DeepseekV4ForCausalLM"
# Under a `device_map`, accelerate's wrapper is a module's `forward`, and calls the first of these.
FORWARD_NAMES = ("_old_forward", "forward")


def enable(model: Model, *, backend: str = "auto", sparse_attention: bool = True, **config_overrides: Any) -> Model:
    """Makes `model` select its keys, and attend to them, with dsa-indexer. It is changed in place, and returned.

    A second call replaces the first. The attention of V4 stays its own.

    Args:
        model: a DeepSeek V3.2, GLM-5 or DeepSeek V4 model of transformers, or a module that holds one.
        backend: as for `Indexer`.
        sparse_attention: False swaps the indexers alone. Attention then keeps its stock bits, and its quadratic memory.
        config_overrides: fields of `IndexerConfig`. Without `cache_dtype`, scoring keeps the model's precision.
    """
    if not isinstance(sparse_attention, bool):
        raise TypeError(f"sparse_attention must be True or False, got {sparse_attention!r}")
    names = {module: host.class_name(module) for module in _modules(model)}
    indexers = {module: forwards.KINDS[name] for module, name in names.items() if name in forwards.KINDS}
    if not indexers:
        raise ValueError(
            f"model must be transformers' own {MODELS}, with a layer that has an indexer; got {type(model).__name__}"
        )
    _check_release()
    geometries = [kind.geometry(module) for module, kind in indexers.items()]
    if any(geometry != geometries[0] for geometry in geometries):
        raise ValueError(f"model must hold indexers of one geometry, got {geometries}: enable each part by itself")
    shared, swapped = (Selector(geometries[0], backend, config_overrides), Rooms(), Rotations()), []
    for layer, (module, name) in enumerate(names.items()):
        if module in indexers:
            swapped.append(_Swapped(module, indexers[module].forwards, forwards.describe, shared, layer))
        elif sparse_attention and name in attention.FORWARDS:
            swapped.append(_Swapped(module, attention.FORWARDS[name], attention.describe, shared, layer))
    for each in swapped:
        each.describe()  # builds what will run, so that a refusal comes now and leaves the model as it was
    disable(model)
    for each in swapped:
        each.install()
    if sparse_attention:
        deferred.install(model, _is_swapped)
    return model


def disable(model: Model) -> Model:
    """Gives `model` its stock indexer and attention back, if they were swapped, and returns it."""
    for module in _modules(model):
        for name in FORWARD_NAMES:
            if isinstance(swapped := vars(module).get(name), _Swapped):
                swapped.uninstall(name)
    deferred.uninstall(model)
    return model


class _Swapped:
    """Stands as one module's `forward`. A class, not a closure, so that a copied model gets a copy of it."""

    def __init__(
        self,
        module: torch.nn.Module,
        known: dict[str, Forward],
        describe: Callable[[Any, Selector], str],
        shared: tuple[Selector, Rooms, Rotations],
        layer: int,
    ) -> None:
        self._module, self._forward, self._describe = module, _forward_of(module, known), describe
        self._shared, self._layer = shared, layer
        self._replaced: Any = None

    @torch.compiler.disable  # a step is planned on the host
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(*self._shared, self._layer, self._stock())
        return self._forward(self._module, call, *args, **kwargs)

    def describe(self) -> str:
        return f"dsa-indexer: {self._describe(self._module, self._shared[0])}"

    def install(self) -> None:
        attributes = vars(self._module)
        name = FORWARD_NAMES[0] if FORWARD_NAMES[0] in attributes else "forward"
        self._replaced = attributes.get(name)
        attributes.update({name: self, "extra_repr": self.describe})

    def uninstall(self, name: str) -> None:
        attributes = vars(self._module)
        del attributes["extra_repr"], attributes[name]
        if self._replaced is not None or name != "forward":
            attributes[name] = self._stock()

    def _stock(self) -> Forward:
        return self._replaced or type(self._module).forward.__get__(self._module)


def _is_swapped(module: torch.nn.Module) -> bool:
    return any(isinstance(vars(module).get(name), _Swapped) for name in FORWARD_NAMES)


def _modules(model: Any) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, such as {MODELS}; got {type(model).__name__}")
    return list(model.modules())


def _check_release() -> None:
    if host.release() < OLDEST_RELEASE:
        raise RuntimeError(f"transformers must be {'.'.join(map(str, OLDEST_RELEASE))} or later, got {host.version()}")


def _forward_of(module: torch.nn.Module, known: dict[str, Forward]) -> Forward:
    """Releases differ in how they tell a module what each token sees, and its signature shows which way."""
    names = " ".join(list(inspect.signature(type(module).forward).parameters)[1:])
    if names not in known:
        raise RuntimeError(
            f"{type(module).__name__}.forward of transformers {host.version()} takes ({names}), which this release of "
            f"dsa-indexer does not know; it knows ({'), ('.join(known)})"
        )
    return known[names]
