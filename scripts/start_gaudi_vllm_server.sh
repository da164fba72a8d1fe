#!/usr/bin/env bash
# Starts a vLLM server on Gaudi. -h lists the flags.
set -euo pipefail

# Replaces this process with a module of dsa_indexer.scripts.launcher, so that signals reach it.
run_launcher() {
    local module=dsa_indexer.scripts.launcher.$1 here command installed_by="" python
    shift
    here=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")

    # pip writes its own interpreter into the first line of the dsa-indexer command.
    if command=$(PATH=$here:$PATH type -P dsa-indexer); then
        read -r installed_by <"$command"
    fi
    # The current folder is dropped from Python's path: a checkout there must not pass for an installed package.
    local start='import sys; sys.path[:] = filter(None, sys.path); import importlib.util, runpy;'
    for python in "$here/python3" "${installed_by#\#!}" python3 python "$here/../.venv/bin/python"; do
        [[ ${python##*/} == python* ]] || continue
        if "$python" -c "$start sys.exit(not importlib.util.find_spec('dsa_indexer'))" 2>/dev/null; then
            exec "$python" -c "$start runpy.run_module('$module', run_name='__main__')" "$@"
        fi
    done
    echo "${0##*/}: error: no Python on PATH has dsa-indexer; activate its environment, or run 'pip install .' in its checkout" >&2
    exit 2
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    run_launcher serve "$@"
fi
