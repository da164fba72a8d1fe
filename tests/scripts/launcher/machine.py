"""A pretend Gaudi machine: a folder with fake tools as the whole PATH, and the scripts run in this process."""

import json
import shlex
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from dsa_indexer.scripts.launcher import serve
from tests.support.paths import ROOT

SCRIPTS = ROOT / "scripts"
INDEXER_CONFIG = {"model_type": "deepseek_v32", "index_n_heads": 4, "index_head_dim": 16, "index_topk": 8}
# The published models' sizes.
LARGE_CONFIG = {
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "quantization_config": {"quant_method": "fp8"},
}
V3_2 = LARGE_CONFIG | {
    "model_type": "deepseek_v32",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
GLM_5 = LARGE_CONFIG | {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}
GLM_5_2 = GLM_5 | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
SMALL = ("-x", "512", "-b", "2")  # so that designing buckets takes no time
# Indices run against module IDs, as they may on a real machine.
HL_SMI = """
case "$*" in
*index,module_id*) echo "index, module_id"; for i in 0 1 2 3 4 5 6 7; do echo "$i, $((7 - i))"; done ;;
*name*) echo name; echo "${FAKE_CHIP:-HL-225}" ;;
topo*) echo "modID   CPU Affinity    NUMA Affinity    "; echo "-----   ------------    -------------    "
    for i in 0 1 2 3; do echo "$i       ${FAKE_CORES:-0-39, 80-119}    0  "; done
    for i in 4 5 6 7; do echo "$i       40-79, 120-159          1  "; done ;;
esac
"""
LSOF = '[ "$1" = "/dev/accel/accel_controlD$FAKE_BUSY_INDEX" ] && echo "python 1 root"'
NUMACTL = 'export FAKE_BINDING="$1 $2 $3 $4"; shift 4; exec "$@"'


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def variables(self):
        exports = (shlex.split(line)[1] for line in self.out.splitlines() if line.startswith("export "))
        return dict(export.split("=", 1) for export in exports)

    @property
    def command(self):
        return shlex.split(self.out.splitlines()[-1])

    def option(self, name):
        assert self.command.count(name) == 1, self.command
        return self.command[self.command.index(name) + 1]


class Machine:
    def __init__(self, folder, capsys):
        self.folder, self.bin, self._capsys = folder, folder / "bin", capsys
        self.bin.mkdir()
        self.record = folder / "started.json"
        self.environ = {
            "PATH": str(self.bin),
            "HOME": str(folder / "home"),
            "FAKE_RECORD": str(self.record),
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_OFFLINE": "1",
        }
        self.model = self.add_model("my models/DeepSeek tiny", INDEXER_CONFIG)

    def add_model(self, name, config):
        (self.folder / name).mkdir(parents=True)
        (self.folder / name / "config.json").write_text(json.dumps(config))
        return str(self.folder / name)

    def add_tool(self, name, body):
        (self.bin / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.bin / name).chmod(0o755)

    def add_cards(self):
        for name, body in {"hl-smi": HL_SMI, "lsof": LSOF, "numactl": NUMACTL}.items():
            self.add_tool(name, body)

    def add_vllm(self, release="current"):
        fake = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("fake_vllm.py"))])
        self.add_tool("vllm", f'exec {fake} "$@"')
        self.environ["FAKE_RELEASE"] = release

    def run(self, *flags, script=serve, **variables):
        status = script.main(["-w", self.model, *SMALL, *map(str, flags)], {**self.environ, **variables})
        return Result(status, *self._capsys.readouterr())

    def dry_run(self, *flags, **variables):
        result = self.run("-D", *flags, **variables)
        assert result.status == 0, result.err
        return result

    def refusal(self, *flags, **variables):
        """The error, after which nothing may have been printed, written or started."""
        before = set(self.folder.rglob("*"))
        result = self.run(*flags, **variables)
        assert (result.status, result.out) == (2, "")
        assert set(self.folder.rglob("*")) == before
        return result.err.splitlines()[-1]

    def started(self):
        return json.loads(self.record.read_text())


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
