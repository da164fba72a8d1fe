"""Selection from scores and counts that any kernel may have written."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from dsa_indexer.cuda.hopper.runtime.build import Grid, Kernel
from dsa_indexer.cuda.hopper.selection.grids import HopperSelector
from dsa_indexer.cuda.hopper.selection.launch import Arguments
from dsa_indexer.cuda.pipeline import Ranking
from dsa_indexer.cuda.scheduling import Launch

if TYPE_CHECKING:
    from dsa_indexer.cuda.hopper.runtime.driver import Launcher


class HopperRanking(Ranking):
    def __init__(
        self,
        launcher: "Launcher",
        choose: Callable[[HopperSelector, int, int, int, bool, bool], tuple[Kernel, Grid]],
        selector: HopperSelector,
        memory: torch.Tensor,
        launch: Launch,
    ) -> None:
        rows = launch.stop_row - launch.first_row
        carried, self.sample_start, self._stride = selector.row_layout(launch.keys, launch.window)
        self.scores = memory.view(torch.float32).view(rows, self._stride)[:, carried:]
        self._launcher, self._launch, self._topk, self._depth = launcher, launch, selector.topk, carried // 2
        self._choose = functools.partial(choose, selector, rows, launch.keys, launch.window, launch.only_decodes)

    def select(
        self,
        visible: torch.Tensor,
        first_key: int,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
        visible_is_new: bool = True,
    ) -> None:
        for_scores = (0, 0, 0) if scores_out is None else (scores_out.data_ptr(), *scores_out.stride())
        arguments = Arguments(
            self.scores.data_ptr(),
            visible.data_ptr(),
            out.data_ptr(),
            self._stride,  # score_stride
            out.stride(0),  # out_row_stride
            out.stride(1),  # out_column_stride
            first_key,
            min(first_key + self._launch.window, self._launch.keys),  # stop_key
            self._topk,
            self._depth,
            self.sample_start,
            visible_is_new,
            *for_scores,  # and it discards no scores, since a source layer goes on to pool them
        )
        with self._launcher:
            self._launcher.launch(*self._choose(scores_out is not None), arguments)
