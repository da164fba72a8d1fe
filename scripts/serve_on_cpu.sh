#!/usr/bin/env bash
# From a checkout: installs vLLM in an environment of its own, once, and serves a tiny model on the CPU.
# It takes the flags of start_gaudi_vllm_server.sh.
set -euo pipefail

if [[ ${1-} == -h || ${1-} == --help ]]; then
    echo "usage: ${0##*/} [flags]"
    echo "Installs vLLM on its first run (about 3 GB), then runs start_gaudi_vllm_server.sh -R with the flags."
    echo "docs/launcher.md lists them, under Rehearsal."
    exit 0
fi

here=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")
venv=${XDG_CACHE_HOME:-$HOME/.cache}/dsa-indexer/vllm-venv
"$here/install_cpu_vllm.sh" "$venv"
PATH=$venv/bin:$PATH exec "$venv/bin/start_gaudi_vllm_server.sh" -R "$@"
