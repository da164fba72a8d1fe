#!/usr/bin/env bash
# Fills a warmup cache for start_gaudi_vllm_server.sh, then exits. -h lists the flags.
set -euo pipefail

# shellcheck source=/dev/null
source "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/start_gaudi_vllm_server.sh"
run_launcher fill "$@"
