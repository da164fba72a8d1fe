"""What transformers gives with an FP8 cache, and for the MTP layer, which it does not build itself."""

import torch

from tests.integrations.vllm.cpu.stock_model import RoundedIndexer, build, load, read


def with_fp8_latents(folder, largest, scales=None):
    model = load(folder)
    for layer, scale in zip(model.model.layers, scales or [1] * len(model.model.layers), strict=True):

        def expand(*parts, expand=layer.self_attn.expand_kv, scale=scale):
            return expand(
                *((x / scale).clamp(-largest, largest).to(torch.float8_e4m3fn).float() * scale for x in parts)
            )

        layer.self_attn.expand_kv = expand
    return model


@torch.no_grad()
def mtp_drafts(folder, contexts, depths, served_selections):
    """The drafts that follow each context."""
    target, (config, weights) = load(folder), read(folder)
    prefix = f"model.layers.{config.num_hidden_layers}."
    own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    outside = ("enorm", "hnorm", "eh_proj", "shared_head", "embed_tokens")
    one_layer = {f"model.layers.0.{name}": value for name, value in own.items() if not name.startswith(outside)}
    one_layer |= {name: weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    config.num_hidden_layers, config.first_k_dense_replace = 1, 0
    config.mlp_layer_types, config.layer_types = ["sparse"], config.layer_types[:1]
    drafter = build(config, one_layer | {"model.norm.weight": own["shared_head.norm.weight"]})

    def normed(states, name):
        return torch.rms_norm(states, states.shape[-1:], own[f"{name}.weight"], config.rms_norm_eps)

    def draft(tokens, depth):
        hidden, tokens = target.model(torch.tensor([tokens[:-1]]), use_cache=False)[0][0], list(tokens)
        for _ in range(depth):
            embedded = target.model.embed_tokens(torch.tensor(tokens[1:]))
            embedded[0] = 0
            joined = torch.cat((normed(embedded, "enorm"), normed(hidden, "hnorm")), 1) @ own["eh_proj.weight"].T
            last = drafter.model(inputs_embeds=joined[None], use_cache=False)[0][0, -1:]
            hidden = torch.cat((hidden, last))
            tokens.append(int(drafter.lm_head(last).argmax()))
        return tokens[len(tokens) - depth :]

    with RoundedIndexer(config, served_selections):
        return list(map(draft, contexts, depths))
