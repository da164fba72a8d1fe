"""The entry points, and the switch. A stand-in for `vllm.platforms` plays each machine."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from dsa_indexer.integrations import vllm as plugin
from dsa_indexer.integrations.vllm import cpu, cuda, releases

UNSET = """
import os, sys
import dsa_indexer  # PyTorch and NumPy, which vLLM has loaded before any plugin
from importlib.util import find_spec

modules, environ = set(sys.modules), dict(os.environ)
from dsa_indexer.integrations.vllm import general_plugin, platform_plugin

assert general_plugin() is platform_plugin() is None and environ == dict(os.environ)
print(*sorted(set(sys.modules) - modules), *{"triton", "transformers", "vllm"} & set(sys.modules))
"""


@pytest.fixture
def machine(monkeypatch):
    def configure(device, gaudi_installed=False, **variables):
        platform = SimpleNamespace(
            device_type=device,
            is_cuda=lambda: device == "cuda",
            is_cpu=lambda: device == "cpu",
            is_out_of_tree=lambda: device == "hpu",
        )
        detectors = {name: (lambda name=name: name if name == device else None) for name in ("cpu", "cuda", "rocm")}
        platforms = SimpleNamespace(current_platform=platform, builtin_platform_plugins=detectors)
        monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
        monkeypatch.setitem(sys.modules, f"{plugin.__name__}.attention_name", mock.Mock())  # it imports vLLM
        monkeypatch.setattr(plugin, "find_spec", lambda name: gaudi_installed)
        for name, value in {"DSA_INDEXER": "1", "DSA_INDEXER_CPU": "", **variables}.items():
            monkeypatch.setenv(name, value)

    for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "before")
    return configure


def test_with_the_switch_unset_the_plugin_imports_and_changes_nothing():
    environ = {name: value for name, value in os.environ.items() if not name.startswith("DSA_INDEXER")}
    result = subprocess.run([sys.executable, "-c", UNSET], env=environ, capture_output=True, text=True)
    assert result.stdout.split() == ["dsa_indexer.integrations", "dsa_indexer.integrations.vllm"], result.stderr


@pytest.mark.parametrize(
    ("device", "options", "offered"),
    [
        (None, {}, True),
        ("cpu", {}, True),
        (None, {"DSA_INDEXER": "0", "DSA_INDEXER_CPU": "1"}, False),
        ("cuda", {}, False),
        ("rocm", {}, False),
        (None, {"gaudi_installed": True}, False),
        ("cuda", {"gaudi_installed": True, "DSA_INDEXER_CPU": "1"}, True),
    ],
)
def test_the_cpu_platform_never_displaces_an_accelerator_unasked(machine, device, options, offered):
    machine(device, **options)
    assert plugin.platform_plugin() == (plugin.CPU_PLATFORM if offered else None)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ("" if offered else "before")


@pytest.mark.parametrize(("device", "host"), [("cuda", "cuda"), ("hpu", "gaudi")])
def test_each_accelerator_gets_its_own_adapter(machine, monkeypatch, device, host):
    installed = []
    for name in ("cpu", "cuda", "gaudi"):
        monkeypatch.setattr(plugin, name, SimpleNamespace(install=lambda name=name: installed.append(name)), False)
    machine(device)
    plugin.general_plugin()
    assert installed == [host]


@pytest.mark.parametrize(("device", "message"), [("rocm", "got the platform"), ("cpu", "VLLM_TARGET_DEVICE")])
def test_any_other_platform_is_refused(machine, device, message):
    machine(device)
    with pytest.raises(RuntimeError, match=message):
        plugin.general_plugin()


def test_a_misspelt_switch_is_an_error(machine):
    machine("cuda", DSA_INDEXER="on")
    with pytest.raises(ValueError, match="DSA_INDEXER must be 0 or 1, got 'on'"):
        plugin.general_plugin()


@pytest.mark.parametrize("host", [cpu, cuda])
@pytest.mark.parametrize("release", ["0.3.5", "0.34.9", "0.4.0rc1"])
def test_an_earlier_release_of_vllm_is_refused(monkeypatch, host, release):
    monkeypatch.setattr(releases, "version", lambda name: release)
    with pytest.raises(RuntimeError, match=f"needs vLLM 0.35 or 0.36 .* got {release}"):
        host.install.__wrapped__()


@pytest.mark.parametrize(
    ("release", "later"),
    [("0.35.0", False), ("0.36.1rc1.dev7+g12ab", False), ("0.37.0", True), ("0.350.0", True), ("1.0", True)],
)
def test_only_a_later_release_is_on_trial(monkeypatch, release, later):
    monkeypatch.setattr(releases, "version", lambda name: release)
    assert releases.is_later() == later
