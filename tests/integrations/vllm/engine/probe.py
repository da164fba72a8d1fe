"""Logs what enters and leaves a layer's indexer and attention, and judges it once the step is over."""

import inspect

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context

from tests.integrations.vllm.engine import exact
from tests.integrations.vllm.engine.row_log import RowLog

EAGER, PIECEWISE, FULL = range(3)
ROUTE_NAMES = ("eager", "piecewise graph", "full graph")
ROWS_AT_ONCE = 128


class Probe:
    def __init__(self, layer, capacity):
        self.layer, self.log = layer, RowLog(capacity)
        run = layer._sparse_indexer_and_attn
        names = tuple(inspect.signature(run).parameters)

        def run_and_log(*args):
            run(*args)
            self._append(**dict(zip(names, args, strict=False)))

        layer._sparse_indexer_and_attn = eager_break_during_capture(run_and_log)

    def _append(self, positions, q_nope, mqa_q, index_q_fp8, index_weights_out, output, **unused):
        context, layer = get_forward_context(), self.layer
        # vLLM's first run has no metadata. It is logged as padding, so that the log is allocated before any capture.
        metadata = (context.attn_metadata or {}).get(layer.layer_name)
        slots = torch.full_like(positions, -1) if metadata is None else context.slot_mapping[layer.layer_name]
        route = PIECEWISE if context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE else EAGER
        if positions.is_cuda and torch.cuda.is_current_stream_capturing():
            route = FULL
        columns = {
            "positions": positions,
            "slots": slots.long(),
            "route": torch.full_like(positions, route),
            "dense": torch.full_like(positions, metadata is not None and layer._use_sparse_mha(metadata)),
            "selected": layer.topk_indices_buffer,
            "q": q_nope,
            "q_rotary": mqa_q,
            "out": output,
        }
        if layer.indexer is not None:
            columns |= {"index_q": index_q_fp8.view(torch.uint8), "index_weights": index_weights_out}
        count = min(len(positions), len(slots))
        self.log.append(**{name: rows[:count] for name, rows in columns.items()})

    def judge(self, tables):
        """`tables` has each cache's block table, on the host. A check counts only for rows that had to choose."""
        rows, layer = self.log.take(), self.layer
        positions, slots, routes, dense = (rows[name].cpu() for name in ("positions", "slots", "route", "dense"))
        block_size, topk = layer.kv_cache.shape[1], rows["selected"].shape[1]
        real, owners = _owners(tables[layer.layer_name], positions, slots, block_size)
        checked, problems, worst = {"padding"} if (slots < 0).any() else set(), [], 0.0
        for request in owners.unique().tolist():
            own = _not_overwritten(real[owners == request], positions)
            own = own[(dense[own] == 0) | (positions[own] >= topk)]  # the others took vLLM's dense attention
            for part in own.split(ROWS_AT_ONCE) if len(own) else ():
                places = part.to(rows["positions"].device)
                some = {name: column[places] for name, column in rows.items()}
                verdicts, errors = self._verdicts(some, tables, request, int(positions[part].max()) + 1)
                worst = max(worst, float(errors.max()))
                sparse_routes = routes[part[positions[part] >= topk]].unique().tolist()
                for name, passed in verdicts.items():
                    checked.update(f"{name}, {ROUTE_NAMES[route]}" for route in sparse_routes)
                    if len(wrong := part[~passed]):
                        problems.append(
                            f"{layer.layer_name}, {ROUTE_NAMES[routes[wrong[0]]]}: wrong {name} in {len(wrong)} of "
                            f"{len(part)} rows from position {positions[wrong[0]]}; attention off by {errors.max():.2g}"
                        )
        return {"rows": len(real), "checked": checked, "problems": problems, "attention_error": worst}

    def _verdicts(self, rows, tables, request, length):
        layer, selected, positions = self.layer, rows["selected"], rows["positions"]

        def pages(name, cache):
            blocks = tables[name][request, : -(-length // cache.shape[1])].long().to(cache.device)
            return cache.view(torch.uint8)[blocks].view(cache.dtype)

        latents = exact.latents(pages(layer.layer_name, layer.kv_cache))[:length]
        errors = exact.attention_error(
            rows["out"], selected, rows["q"], rows["q_rotary"], latents, layer.W_UK_T, layer.W_UV, layer.scale
        ).cpu()
        verdicts = {
            "form": exact.is_well_formed(selected, positions).cpu(),
            "attention": errors <= exact.ATTENTION_TOLERANCE,
        }
        if layer.indexer is not None:
            keys = exact.index_keys(pages(layer.indexer.k_cache.prefix, layer.indexer.k_cache.kv_cache))[:length]
            verdicts["selection"] = exact.is_top(
                selected, positions, rows["index_q"], rows["index_weights"], keys
            ).cpu()
        return verdicts, errors


def _owners(table, positions, slots, block_size):
    """The rows whose position some request's table puts at their slot, and those requests.

    Requests that share that block share all before it. This leaves out padding, vLLM's null block, and the rejected
    tokens of a draft's first pass, which vLLM runs at stale positions and then ignores.
    """
    owns = table[:, positions // block_size] * block_size + positions % block_size == slots
    rows = (owns.any(0) & (slots >= block_size)).nonzero()[:, 0]
    return rows, owns[:, rows].int().argmax(0)


def _not_overwritten(rows, positions):
    """A draft's later passes rewrite the keys of rejected tokens, so the cache no longer has what those rows saw."""
    later = torch.cat((positions[rows][1:], positions.new_full((1,), torch.iinfo(positions.dtype).max)))
    return rows[positions[rows] < later.flip(0).cummin(0).values.flip(0)]
