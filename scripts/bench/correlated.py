"""Keys and queries whose selections resemble a trained model's. No real ones are public.

The constants are fitted to what others report of GLM-5 and DeepSeek V4, for the best 2,048 of 100,000 keys:

- About half of the heads' products are negative.
- A token keeps 84% or more of its predecessor's picks, and 16 tokens' union is 6 to 7 times smaller than their sum.
- The picks lie in about 127 pages of 64 keys, which hold 97% of the next token's.
- About 10 scores equal the k-th in FP16, and 80 in BF16.
"""

import math

import torch

TOPICS, PASSAGE_TOKENS = 8191, 200
TOPIC_SHARE = 0.96  # of a key's variance
DRIFT_TOKENS = 19  # after this many, a query has turned through a right angle


def keys(noise: torch.Tensor, topics: torch.Tensor, requests: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The keys of a passage lie around one of the `TOPICS` rows of `topics`."""
    topic = (positions // PASSAGE_TOKENS + 1009 * requests) % TOPICS
    return topics.index_select(0, topic).mul_(TOPIC_SHARE**0.5).add_(noise, alpha=(1 - TOPIC_SHARE) ** 0.5)


def queries(requests: torch.Tensor, heads: int, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """With their weights, for rows of these requests. A request's queries turn from one random point to the next."""
    device, count = requests.device, int(requests.max()) + 1
    row = torch.arange(len(requests), device=device)
    point = row // DRIFT_TOKENS + 2 * requests  # so that no two requests share one
    points = torch.randn(len(requests) // DRIFT_TOKENS + 2 * count, heads, dim, device=device)
    angle = (row % DRIFT_TOKENS * (math.pi / 2 / DRIFT_TOKENS))[:, None, None]
    q = angle.cos() * points.index_select(0, point) + angle.sin() * points.index_select(0, point + 1)
    return q, torch.randn(count, heads, device=device).index_select(0, requests)
