"""The keys of a model's config: typed access to them, and the defaults of those that a file leaves out."""

import re
from collections.abc import Mapping
from typing import Any

from dsa_indexer import checks

V4 = "deepseek_v4"
V4_RATIO, V4_UNINDEXED_RATIO = 4, 128
MAX_LAYERS = 1 << 16


def _defaults(heads: int, topk: int, layers: int, context: int, **others: Any) -> dict[str, Any]:
    geometry = {"index_n_heads": heads, "index_head_dim": 128, "index_topk": topk}
    return {**geometry, "num_hidden_layers": layers, "max_position_embeddings": context, **others}


# Those of transformers' config classes, which vLLM loads too. V4.1 has no such class; these are its checkpoint's.
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "axk2": _defaults(16, 2048, 48, 131072),
    "deepseek_v32": _defaults(64, 2048, 61, 163840),
    V4: _defaults(64, 512, 43, 1 << 20),
    "deepseek_v41": _defaults(32, 512, 40, 1 << 20),
    "dots3_note": _defaults(64, 2048, 46, 524288),
    "glm5_next": _defaults(32, 2048, 45, 1 << 20, index_kpool=16),
    "glm_moe_dsa": _defaults(32, 2048, 78, 202752),
    "hy_v4": _defaults(16, 2048, 34, 262144, index_topk_freq=4),
    "hy_v4_vl": _defaults(32, 2048, 78, 262144, index_topk_freq=4),
    "mistral_large4": _defaults(32, 2048, 72, 1 << 20),
}
FAMILY_ALIASES = {"deepseek_ref": V4}
ARCHITECTURES = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": V4,
    "DeepseekV41ForCausalLM": "deepseek_v41",
    "GlmMoeDsaForCausalLM": "glm_moe_dsa",
    "LongcatCausalLM": "longcat",
    "LongcatFlashForCausalLM": "longcat",
}


def family_of(model_type: Any) -> str:
    """The `model_type` of a whole model, given that or its language model's."""
    name = re.sub("_text$", "", str(model_type or ""))
    return FAMILY_ALIASES.get(name, name)


class ConfigKeys:
    """One section of a config. Each error names the key, and the `source` that it came from."""

    def __init__(self, values: Mapping[str, Any], source: str, family: str = "") -> None:
        self.values, self.source, self.family = values, source, family

    @classmethod
    def of_model(cls, values: Mapping[str, Any], source: str) -> "ConfigKeys":
        """The language model's keys, over its family's defaults."""
        nested = values.get("text_config")
        if isinstance(nested, Mapping):
            values = {**values, **nested}
        family = cls(values, source)._recognise()
        return cls({**FAMILY_DEFAULTS.get(family, {}), **values}, source, family)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def name(self, key: str) -> str:
        return f"{key} of {self.source}"

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int | None = None) -> int:
        return checks.integer(self.name(key), _whole(self.get(key, default)), low, high)

    def integers(self, key: str) -> list[int]:
        given = self.get(key, [])
        if not isinstance(given, (list, tuple)) or any(type(_whole(value)) is not int for value in given):
            raise ValueError(f"{self.name(key)} must be a list of integers, got {given!r}")
        return [int(value) for value in given]

    def choice(self, key: str, allowed: tuple[Any, ...]) -> Any:
        """The first of `allowed` is the default."""
        value = _whole(self.get(key, allowed[0]))
        checks.choice(self.name(key), value, allowed)
        return value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, (default, not default, 0, 1)))

    def section(self, key: str) -> "ConfigKeys":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise ValueError(f"{self.name(key)} must be a JSON object, got {values!r}")
        return ConfigKeys(values, f"the {key} of {self.source}")

    def layer_count(self, default: int | None = None) -> int:
        """The number of attention layers, MTP layers apart."""
        if self.family.startswith("longcat") and self.get("num_layers") is not None:
            return 2 * self.integer("num_layers", high=MAX_LAYERS)  # each of its layers attends twice
        if self.get("num_hidden_layers", default) is None:
            raise ValueError(f"{self.source} gives no num_hidden_layers; pass a checkpoint's config")
        return self.integer("num_hidden_layers", default, high=MAX_LAYERS)

    def _recognise(self) -> str:
        """Tools rewrite `model_type` so that an older transformers opens a checkpoint, and some files have none."""
        family = family_of(self.get("model_type"))
        if family in FAMILY_DEFAULTS:
            return family
        architectures = self.get("architectures")
        for name in map(str, architectures if isinstance(architectures, (list, tuple)) else ()):
            if name in ARCHITECTURES:
                return ARCHITECTURES[name]
        ratios = self.get("compress_ratios")
        has_v4_ratios = isinstance(ratios, (list, tuple)) and (V4_RATIO in ratios or V4_UNINDEXED_RATIO in ratios)
        return V4 if has_v4_ratios and not self.get("index_source_layer_ids") else family


def _whole(value: Any) -> Any:
    """Some writers of JSON save a count as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
