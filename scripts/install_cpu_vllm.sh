#!/usr/bin/env bash
# Installs PyPI's vLLM without its GPU packages, and this checkout, in a virtual environment. It needs about 3 GB.
set -euo pipefail

if [[ $# -ne 1 || $1 == -* ]]; then
    echo "usage: ${0##*/} FOLDER" >&2
    exit 2
fi
venv=$1
here=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")
pins=$here/cpu_vllm_constraints.txt
python=$venv/bin/python

# uv is many times faster than pip, but reads none of pip's settings, such as a mirror's address.
install() {
    "$venv/bin/uv" pip install --quiet --python "$python" --constraints "$pins" "$@" ||
        "$python" -m pip install --quiet --constraint "$pins" "$@"
}

if ! cmp --silent "$pins" "$venv/installed-pins.txt"; then
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "${0##*/}: error: vLLM needs Python 3.11 or later, got $(python3 --version)" >&2
        exit 2
    fi
    if [[ -n $(ls -A -- "$venv" 2>/dev/null) && ! -f $venv/pyvenv.cfg ]]; then
        echo "${0##*/}: error: FOLDER must be new, empty or a virtual environment, got $venv" >&2
        exit 2
    fi
    echo "installing vLLM in $venv" >&2
    python3 -m venv "$venv"
    "$python" -m pip install --quiet --constraint "$pins" torch uv
    install --no-deps vllm
    "$python" -I - >"$venv/vllm-requirements.txt" <<'PYTHON'
import re
from importlib.metadata import requires

for_gpus = "torch|pynv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming"
print(*(line for line in requires("vllm") if "extra ==" not in line and not re.match(for_gpus, line, re.I)), sep="\n")
PYTHON
    install -r "$venv/vllm-requirements.txt"
    install --no-deps triton==3.8.0 # last and unconstrained: a CUDA build of PyTorch pins an older one
    cp "$pins" "$venv/installed-pins.txt"
fi
install --no-deps --editable "$here/.."
