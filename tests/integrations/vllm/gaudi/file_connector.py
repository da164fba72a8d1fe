"""A KV connector that passes a prompt's whole blocks through files. Like NIXL, it moves the caches it was given."""

import dataclasses
import hashlib
from pathlib import Path

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


@dataclasses.dataclass
class Moves(KVConnectorMetadata):
    requests: dict  # for each, its file and its blocks


class FileConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config, *args, **kwargs):
        super().__init__(vllm_config, *args, **kwargs)
        transfer = vllm_config.kv_transfer_config
        self.folder, self.saves = Path(transfer.kv_connector_extra_config["folder"]), transfer.is_kv_producer
        self.size, self.waiting = vllm_config.cache_config.block_size, {}

    def stored(self, request):
        name = hashlib.sha256(repr(request.prompt_token_ids).encode()).hexdigest()
        return self.folder / name, (request.num_prompt_tokens - 1) // self.size

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0 if self.saves else self.stored(request)[1] * self.size - num_computed_tokens, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self.waiting[request.request_id] = request, blocks.get_block_ids()[0]

    def build_connector_meta(self, scheduler_output):
        cached = scheduler_output.scheduled_cached_reqs
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if blocks and name in self.waiting:
                self.waiting[name][1].extend(blocks[0])
        moves = {}
        for name, (request, blocks) in list(self.waiting.items()):
            path, count = self.stored(request)
            computed = request.num_computed_tokens + scheduler_output.num_scheduled_tokens.get(name, 0)
            if not self.saves or computed >= request.num_prompt_tokens:
                moves[f"move {name}"] = path, torch.tensor(blocks[:count], dtype=torch.long)
                del self.waiting[name]
        return Moves(moves)

    def register_kv_caches(self, kv_caches):
        self.caches = {name: cache.view(torch.uint8) for name, cache in kv_caches.items()}

    def start_load_kv(self, forward_context, **kwargs):
        for path, blocks in () if self.saves else self._get_connector_metadata().requests.values():
            for name, pages in torch.load(path).items():
                self.caches[name][blocks] = pages

    def wait_for_save(self):
        for path, blocks in self._get_connector_metadata().requests.values() if self.saves else ():
            torch.save({name: cache[blocks] for name, cache in self.caches.items()}, path)

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, *args, **kwargs):
        pass
