"""transformers' own model, with its indexer's queries and keys rounded to FP8 as vLLM rounds them."""

from collections import defaultdict
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

NEAR_TIE = 0.1  # of the spread of a row's scores; one key element rounded the other way moves a score by less


def through_fp8(vectors):
    scales = (vectors.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (vectors / scales).to(torch.float8_e4m3fn).float() * scales


class RoundedIndexer(TorchFunctionMode):
    """Rounds the indexer's operands, and settles near-ties as the server did.

    The two models' activations differ by about 1e-6, which now and then rounds an element to another FP8 value and
    swaps two keys at the cut-off. Which rows that hits depends on the CPU, and one swap changes every later token.
    """

    def __init__(self, config, served_selections):
        super().__init__()
        self.geometry, self.topk = (config.index_n_heads, config.index_head_dim), config.index_topk
        self.served = defaultdict(list)
        for visible, keys in served_selections:
            self.served[visible].append(keys)
        self.products = self.rows = self.near_ties = self.selections = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        # The indexer's is the one product of [batch, tokens, heads, size] with [batch, 1, size, keys].
        if function is torch.matmul and args[0].shape[2:] == self.geometry and args[1].shape[1] == 1:
            args, self.products = (through_fp8(args[0]), through_fp8(args[1].mT).mT), self.products + 1
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.topk and self.selections < self.products:  # the experts' router calls it too
            self.selections += 1
            for row in range(self.topk, args[0].shape[1]):
                self.settle(args[0][0, row, : row + 1], result.indices[0, row])
            return SimpleNamespace(indices=result.indices)
        return result

    def settle(self, scores, own):
        self.rows += 1
        if not len(served := torch.tensor(self.served[len(scores)])):
            return
        best_left_out = scores.expand(len(served), -1).scatter(1, served, -torch.inf).amax(1)
        shortfall, closest = (best_left_out - scores[served].amin(1)).min(0)
        if shortfall <= NEAR_TIE * scores.std() and not torch.equal(served[closest], own.sort().values):
            own.copy_(served[closest])
            self.near_ties += 1


def load(folder):
    """In FP32."""
    config, weights = read(folder)
    draft = f"model.layers.{config.num_hidden_layers}."  # which transformers does not build
    return build(config, {name: value for name, value in weights.items() if not name.startswith(draft)})


def read(folder):
    """transformers' own dequantiser refuses a partial block, which `kv_a_proj_with_mqa` always ends in."""
    from safetensors.torch import load_file
    from transformers import AutoConfig

    config, stored = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    quantization = vars(config).pop("quantization_config", None)
    weights = {name: value.float() for name, value in stored.items()}
    for name in [name for name in weights if name.endswith("_scale_inv")]:
        weight = weights[name.removesuffix("_scale_inv")]
        scales = torch.kron(weights.pop(name), torch.ones(quantization["weight_block_size"]))
        weight *= scales[: weight.shape[0], : weight.shape[1]]
    return config, weights


def build(config, weights):
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def log_probabilities(folder, sequences, served_selections, model=None):
    """What follows each token of each sequence, [tokens, vocabulary]; and the share of rows with a near-tie."""
    model = model or load(folder)
    with torch.no_grad(), RoundedIndexer(model.config, served_selections) as mode:
        results = [model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1) for tokens in sequences]
    assert mode.products == len(sequences) * sum(layer.self_attn.indexer is not None for layer in model.model.layers)
    return results, mode.near_ties / max(mode.rows, 1)
