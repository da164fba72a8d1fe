"""Block-FP8 checkpoints, dequantised as they load: PyPI's vLLM has no FP8 kernel for a CPU."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from dsa_indexer.intmath import ceil_div

SCALE_SUFFIX = "_scale_inv"

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def install() -> None:
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM

    # vLLM checks this for its own kernels, before the platform can tell it that the layers will be unquantised.
    dtypes = [*Fp8Config.get_supported_act_dtypes(), torch.float32]
    Fp8Config.get_supported_act_dtypes = staticmethod(lambda: dtypes)
    for model in (DeepseekV2ForCausalLM, DeepSeekMTP):
        model.load_weights = _dequantizing(model.load_weights)


def block_shape(hf_config: Any) -> Sequence[int] | None:
    """The rows and columns that share a scale, or None unless the checkpoint is block-FP8."""
    quantization = getattr(hf_config, "quantization_config", None) or {}
    return quantization.get("weight_block_size") if quantization.get("quant_method") == "fp8" else None


def dequantized(tensors: NamedTensors, block: Sequence[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Joins each FP8 weight with its scales, which may come before it, or in another file."""
    weights: dict[str, torch.Tensor] = {}
    scales: dict[str, torch.Tensor] = {}
    for name, tensor in tensors:
        if name.endswith(SCALE_SUFFIX):
            name = name.removesuffix(SCALE_SUFFIX)
            scales[name] = tensor.clone()  # a streaming loader reuses its buffer
        elif tensor.dtype == torch.float8_e4m3fn:
            weights[name] = tensor.clone()
        else:
            yield name, tensor
        if name in weights and name in scales:
            yield name, _dequantize(name, weights.pop(name), scales.pop(name), block)
    if weights:
        name = next(iter(weights))
        raise ValueError(f"the checkpoint has the FP8 weight {name}, but no {name}{SCALE_SUFFIX}")


def _dequantize(name: str, weight: torch.Tensor, scales: torch.Tensor, block: Sequence[int]) -> torch.Tensor:
    """The last blocks may be partial."""
    rows, columns = weight.shape
    expected = ceil_div(rows, block[0]), ceil_div(columns, block[1])
    if scales.shape != expected:
        raise ValueError(
            f"{name}{SCALE_SUFFIX} must have shape {expected} for a weight_block_size of {list(block)}, "
            f"got {tuple(scales.shape)}"
        )
    if scales.dtype == torch.uint8:  # exponents, saved as bytes
        scales = scales.view(torch.float8_e8m0fnu)
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return weight.float().mul_(spread[:rows, :columns])


def _dequantizing(load_weights: Callable[[Any, NamedTensors], set[str]]) -> Callable[[Any, NamedTensors], set[str]]:
    @functools.wraps(load_weights)
    def load(model: Any, weights: NamedTensors) -> set[str]:
        block = block_shape(model.config)
        return load_weights(model, dequantized(weights, block) if block else weights)

    return load
