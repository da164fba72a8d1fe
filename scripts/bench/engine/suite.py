"""Times vLLM's engine with and without the plugin, on random models."""

import argparse
import json
import os
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from dsa_indexer.checks import Unavailable
from dsa_indexer.dispatch import choose_device
from dsa_indexer.scripts.bench.contest import OURS
from dsa_indexer.scripts.bench.engine import processes, report
from dsa_indexer.scripts.bench.engine.processes import Engine, EngineFailed, Report
from dsa_indexer.scripts.bench.output import printer
from dsa_indexer.scripts.support.failures import EXIT_CRASH, EXIT_WRONG_RESULT
from dsa_indexer.scripts.support.random_model import RandomModel
from dsa_indexer.scripts.support.verify import Mismatch
from dsa_indexer.warmup.facts import software_versions

MODELS = {
    "DeepSeek V3.2": RandomModel(),
    "GLM-5 with MTP": RandomModel(glm=True, layers=12, drafts=1),  # with 16 layers, four engines would not fit 80 GB
}


class Gpu(NamedTuple):
    name: str
    free_bytes: int
    visible_as: str  # in CUDA_VISIBLE_DEVICES


def engine_arguments(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, got {text!r}")
    return value


def run(args: argparse.Namespace) -> int:
    if not (models := {title: model for title, model in MODELS.items() if args.only in title}):
        raise ValueError(f"--only must be part of a model's name: {' or '.join(MODELS)}; got {args.only!r}")
    gpu = find_gpu(args.device)
    versions = {**software_versions(), "device": gpu.name}
    show = printer(args)
    show(*(f"{key}: {value}" for key, value in versions.items()), "", sep="\n")

    engines = [Engine(title, model, plugin) for title, model in models.items() for plugin in (False, True)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu.visible_as}
    outcomes: dict[str, dict[bool, Report | EngineFailed]] = {title: {} for title in models}
    results, failures, status = [], [], 0
    for wave in processes.waves(engines, gpu.free_bytes):
        for engine, outcome in processes.run_wave(wave, args.engine_args, environment, show):
            title = engine.title
            outcomes[title][engine.plugin] = outcome
            if isinstance(outcome, EngineFailed):
                failures.append(str(outcome))
                print(outcome, file=sys.stderr, flush=True)
                status = EXIT_CRASH
            if len(outcomes[title]) < 2 or not (reports := _reports(outcomes[title])):
                continue
            try:
                result = report.compare(reports)
            except Mismatch as error:
                failures.append(f"{title}: wrong result: {error}")
                print(failures[-1], file=sys.stderr, flush=True)
                status = EXIT_WRONG_RESULT
            else:
                results.append({"model": title, "sizes": engine.model._asdict(), **result})
                show("", *report.table(f"{title}, {engine.model.layers} layers", result), "", sep="\n")
    if args.json:
        whole = {"environment": versions, "engine_args": args.engine_args, "results": results, "failures": failures}
        print(json.dumps(whole, indent=2))
    return status


def _reports(outcomes: dict[bool, Report | EngineFailed]) -> dict[str, Report]:
    named = {report.STOCK: outcomes[False], OURS: outcomes[True]}
    return {name: outcome for name, outcome in named.items() if not isinstance(outcome, EngineFailed)}


def find_gpu(wanted: str) -> Gpu:
    device = choose_device(wanted)[0]
    if device.type != "cuda" or not find_spec("vllm"):
        raise Unavailable(
            f"--suite engine needs vLLM and an NVIDIA GPU, got {'no vLLM' if device.type == 'cuda' else device}"
        )
    index, listed = device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    visible_as = listed.split(",")[index].strip() if listed else str(index)
    return Gpu(torch.cuda.get_device_name(index), torch.cuda.mem_get_info(index)[0], visible_as)
