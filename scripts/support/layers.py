"""The attention layers of published models, as one of several tensor-parallel ranks has them."""

from typing import NamedTuple

import torch

from dsa_indexer import IndexerConfig
from dsa_indexer.latent_format import LayerShape


class Model(NamedTuple):
    index_heads: int
    whole: LayerShape
    selecting_share: float  # of its layers; the others share indices

    def config(self, **limits: object) -> IndexerConfig:
        return IndexerConfig.from_model("deepseek-v3.2", num_heads=self.index_heads, **limits)

    def shape(self, ranks: int) -> LayerShape:
        if self.whole.num_heads % ranks:
            raise ValueError(f"the number of ranks must divide the model's {self.whole.num_heads} heads, got {ranks}")
        return self.whole._replace(num_heads=self.whole.num_heads // ranks)


MODELS = {
    "deepseek-v3.2": Model(64, LayerShape(128, 128, 64, 512, 128, 0.135, torch.bfloat16), 1),
    "glm-5.2": Model(32, LayerShape(64, 192, 64, 512, 256, 0.0625, torch.bfloat16), 21 / 78),
}
