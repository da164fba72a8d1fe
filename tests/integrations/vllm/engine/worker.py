"""vLLM's own worker, with a probe in each layer. It writes a line of JSON for each step that it judges."""

import json
from pathlib import Path

import torch
from vllm.v1.worker.gpu_worker import Worker

from tests.integrations.vllm.engine import exact
from tests.integrations.vllm.engine.features import Piece, scheduling_features
from tests.integrations.vllm.engine.probe import Probe
from tests.integrations.vllm.engine.setups import STEPS


class ProbedWorker(Worker):
    judging = False

    def load_model(self, **options):
        super().load_model(**options)
        scheduler, layers = self.scheduler_config, self.compilation_config.static_forward_context.values()
        capacity = 2 * scheduler.max_num_batched_tokens  # a draft layer runs several times in a step
        self.probes = [Probe(layer, capacity) for layer in layers if hasattr(layer, "_sparse_indexer_and_attn")]
        self.previous, self.experts_ran = {}, False
        for module in self.get_model().modules():
            if hasattr(module, "experts"):
                module.register_forward_hook(lambda *_: setattr(self, "experts_ran", True))

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        self.judge_steps(True)
        return times

    @torch.inference_mode()
    def judge_steps(self, judging):
        self.judging, self.experts_ran = judging, False
        for probe in self.probes:
            probe.log.clear()

    @torch.inference_mode()
    def sample_tokens(self, *args):
        state = self.model_runner.execute_model_state
        output = super().sample_tokens(*args)  # which also runs the drafts
        if self.judging and state is not None:
            with Path(STEPS).open("a") as steps:
                print(json.dumps(self._judge(state.input_batch)), file=steps)
        return output

    def _judge(self, batch):
        tables = _tables(self.model_runner, batch)
        pieces = _pieces(batch, tables[self.probes[0].layer.layer_name])
        features, problems, worst = set(scheduling_features(pieces, self.previous)), [], 0.0
        self.previous |= {piece.request: piece for piece in pieces}
        if self.experts_ran:
            features.add("experts")
        for index, probe in enumerate(self.probes):
            verdict, is_draft = probe.judge(tables), index >= self.model_config.hf_config.num_hidden_layers
            problems += verdict["problems"]
            worst = max(worst, verdict["attention_error"])
            if verdict["rows"] < batch.num_tokens - is_draft * batch.num_draft_tokens:
                problems.append(f"layer {index} logged {verdict['rows']} of {batch.num_tokens} tokens")
            features |= {f"draft's {name}" if is_draft else name for name in verdict["checked"]}
            features |= set(_layer_features(probe.layer))
        return {"pieces": pieces, "features": sorted(features), "problems": problems, "attention_error": worst}


def _tables(runner, batch):
    """By cache. vLLM leaves an earlier request's blocks after the end of a row, and another may own them by now."""
    tables = {}
    for index, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        table = runner.block_tables.input_block_tables[index][: batch.num_reqs].cpu()
        lengths = torch.tensor(runner.block_tables.num_blocks.np[index, batch.idx_mapping_np])
        tables |= dict.fromkeys(group.layer_names, table * (torch.arange(table.shape[1]) < lengths[:, None]))
    return tables


def _pieces(batch, table):
    starts, positions = batch.query_start_loc_np.tolist(), batch.positions.tolist()
    return [
        Piece(
            name, positions[starts[at]], starts[at + 1] - starts[at], int(batch.prefill_len_np[at]), int(table[at, 0])
        )
        for at, name in enumerate(batch.req_ids)
    ]


def _layer_features(layer):
    yield layer.attn_backend.get_name()
    yield "FP8 weights" if layer.q_b_proj.weight.dtype == exact.FP8 else "BF16 weights"
    yield "FP8 cache" if layer.kv_cache.shape[-1] == exact.PACKED_BYTES else "BF16 cache"
