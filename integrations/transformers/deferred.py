"""Up to 5.25, V3.2 and GLM build a mask of queries by keys before their first layer. This puts that off."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dsa_indexer.config import IndexerConfig
from dsa_indexer.integrations.transformers import host
from dsa_indexer.integrations.transformers.masks import Shape, Visibility, skip_padding

MODELS = ("DeepseekV32Model", "GlmMoeDsaModel")
GENERATE_MASKS = "create_masks_for_generate"

IsSwapped = Callable[[torch.nn.Module], bool]


class DeferredMask:
    """Goes to the layers of one forward pass in place of their mask.

    Each method that takes a cache is called before that layer has updated it.
    """

    def __init__(self, padding: torch.Tensor | None) -> None:
        self._padding = padding
        self._dense: torch.Tensor | None = None
        self._packed_positions: torch.Tensor | None = None
        self._device: torch.device | None = None
        self.past = 0  # the tokens in the cache, padding included

    @property
    def was_built(self) -> bool:
        return self._dense is not None

    @property
    def was_opened(self) -> bool:
        return self._device is not None

    def build(self, module: Any, hidden_states: torch.Tensor, cache: Any, positions: Any) -> torch.Tensor:
        """The stock mask."""
        if self._dense is None:
            arguments = module.config, hidden_states, self._padding, cache, positions
            create = host.modeling(module).create_causal_mask
            self._dense = create(*arguments, layer_idx=module.layer_idx, allow_is_causal_skip=False)
        return self._dense.to(hidden_states.device)

    def open(self, module: Any, hidden_states: torch.Tensor, cache: Any, positions: Any) -> None:
        """Notes what `read` needs."""
        if not self.was_opened:
            self.past = 0 if cache is None else int(cache.get_query_offset(module.layer_idx))
            self._packed_positions = positions if cache is None and self._padding is None else None
        self._device = hidden_states.device

    def read(self, shape: Shape) -> Visibility:
        stop = self.past + shape.tokens
        seen = np.broadcast_to(np.arange(self.past + 1, stop + 1), shape[:2])
        first = np.zeros(shape[:2], dtype=np.int64)
        if self._packed_positions is not None:
            restarts = np.diff(self._packed_positions.cpu().numpy()) != 1
            first[:, 1:] = np.maximum.accumulate(restarts * np.arange(1, shape.tokens), axis=1)
        if self._padding is None:
            return Visibility(first, seen - first)
        given = self._padding[:, :stop].to(self._device, torch.bool)
        real = given.cpu().numpy()
        if real.shape[1] == stop and real.all():
            return Visibility(first, seen)
        real = np.pad(real, ((0, 0), (0, stop - real.shape[1])))
        seen = np.count_nonzero(real[:, : self.past], 1)[:, None] + real[:, self.past :].cumsum(1)
        return skip_padding(
            Visibility(first, seen), real, torch.nn.functional.pad(given, (0, shape.keys - given.shape[1]))
        )


def from_deferred(config: IndexerConfig, mask: DeferredMask, shape: Shape) -> Visibility:
    return mask.read(shape)


def install(model: torch.nn.Module, is_swapped: IsSwapped) -> None:
    if host.release() >= (5, 26):
        return
    for module in model.modules():
        if host.class_name(module) in MODELS:
            hook = functools.partial(_defer, is_swapped)
            vars(module)["_deferring_hook"] = module.register_forward_pre_hook(hook, with_kwargs=True)
        elif hasattr(module, "generate") and any(host.class_name(each) in MODELS for each in module.children()):
            vars(module).setdefault(GENERATE_MASKS, _leave_to_the_model)


def uninstall(model: torch.nn.Module) -> None:
    for attributes in map(vars, model.modules()):
        if "_deferring_hook" in attributes:
            attributes.pop("_deferring_hook").remove()
        if attributes.get(GENERATE_MASKS) is _leave_to_the_model:
            del attributes[GENERATE_MASKS]


def _leave_to_the_model(attention_mask: torch.Tensor | None, **kwargs: Any) -> torch.Tensor | None:
    """For a static cache, `generate` would build the mask itself."""
    return attention_mask


@torch.compiler.disable
def _defer(is_swapped: IsSwapped, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    padding = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    custom = padding is not None and getattr(padding, "ndim", None) != 2
    if custom or kwargs.get("is_causal", getattr(model.config, "is_causal", None)) is False:
        return None
    modules = (module for layer in model.layers for module in (layer.self_attn, layer.self_attn.indexer))
    if not all(module is None or is_swapped(module) for module in modules):  # a part has been disabled
        return None
    by_type = dict.fromkeys(model.config.layer_types, DeferredMask(padding))  # the model takes these as ready
    return ((args[0], by_type, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "attention_mask": by_type})
