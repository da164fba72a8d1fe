"""Reaches transformers through the modules that a model has already loaded."""

import sys
from typing import Any

import torch


def version() -> str:
    return sys.modules["transformers"].__version__


def release() -> tuple[int, ...]:
    return tuple(map(int, version().split(".")[:2]))


def class_name(module: torch.nn.Module) -> str:
    """Empty for a class from elsewhere, such as a checkpoint's own code, which may compute anything."""
    return type(module).__name__ if type(module).__module__.startswith("transformers.models.") else ""


def modeling(module: torch.nn.Module) -> Any:
    """The Python module that defines `module`'s class."""
    return sys.modules[type(module).__module__]


def cache_layer(cache: Any, index: int) -> Any:
    layers = getattr(cache, "layers", ())
    return layers[index] if index < len(layers) else None


def concatenates(cache: Any, layer: Any) -> bool:
    """Whether `cache.update` would do nothing but join the new tokens to a copy of the layer's old ones."""
    caches = sys.modules["transformers.cache_utils"]
    plain = type(cache).update is caches.Cache.update and not cache.offloading
    return plain and layer is not None and type(layer).update is caches.DynamicLayer.update


def placement(module: Any, projection: str) -> tuple[torch.device, torch.dtype]:
    """Where the output of a module's `projection` will be, and its dtype, as far as the weights tell."""
    weight = getattr(getattr(module, projection), "weight", None)
    if isinstance(weight, torch.Tensor) and weight.element_size() > 1 and weight.is_floating_point():
        return weight.device, weight.dtype
    # A quantised projection has no such weight. The norms stay in the dtype of the activations.
    norm = next(each for name, each in module.named_parameters() if "norm" in name)
    return norm.device, norm.dtype
