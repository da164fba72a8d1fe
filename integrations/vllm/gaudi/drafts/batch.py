"""The runner's requests, and the passes through a model that a step makes of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dsa_indexer import IndexerConfig
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.integrations.vllm.gaudi import support
from dsa_indexer.integrations.vllm.gaudi.drafts.rows import Run, lay_out


class Pass(NamedTuple):
    """One call of the target model. Data-parallel ranks that have nothing to do make one without requests."""

    requests: list[str]
    runs: list[Run]
    shape: tuple[int, int]  # requests and rows of each, with padding
    positions: torch.Tensor
    metadata: Any
    hidden: torch.Tensor  # [rows, size]


class Batch:
    def __init__(self, runner: Any, config: IndexerConfig) -> None:
        support.require(runner, "requests", "input_batch", "_resolve_all_blocks", "device")
        support.require(runner.input_batch, "req_id_to_index", "token_ids_cpu", "num_tokens", "num_tokens_no_spec")
        self._runner, self._config = runner, config

    def run(self, request: str, count: int) -> Run:
        state = self._runner.requests[request]
        (blocks,) = self._runner._resolve_all_blocks([state.block_ids[0]])  # the defragmenter may have moved them
        return Run(state.num_computed_tokens, count, np.array(blocks))

    def tokens(self, request: str, first: int, count: int) -> list[int]:
        """Those of them that are known."""
        batch = self._runner.input_batch
        row = batch.req_id_to_index[request]
        return batch.token_ids_cpu[row, first : min(first + count, batch.num_tokens_no_spec[row])].tolist()

    def last_sampled(self, request: str) -> int:
        return self._runner.requests[request].output_token_ids[-1]

    def append(self, request: str, token: int) -> None:
        batch = self._runner.input_batch
        row = batch.req_id_to_index[request]
        known = batch.num_tokens_no_spec[row]
        batch.token_ids_cpu[row, known : known + 1] = token
        batch.num_tokens[row] = batch.num_tokens_no_spec[row] = known + 1
        self._runner.requests[request].output_token_ids.append(token)

    def decode(self, runs: Sequence[Run], width: int, bucket: Bucket, like: Any) -> tuple[torch.Tensor, Any]:
        """Positions, and metadata that is otherwise `like` the runner's."""
        size, limit = self._config.block_size, self._config.max_model_len
        fields = lay_out(runs, width, bucket, size, self._runner._PAD_BLOCK_ID, limit)._asdict()
        positions = self.upload(fields.pop("positions"))
        uploaded = {name: self.upload(values, getattr(like, name).dtype) for name, values in fields.items()}
        return positions, dataclasses.replace(like, **uploaded)

    def upload(self, values: np.ndarray, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu").to(self._runner.device, non_blocking=True)
