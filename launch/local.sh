#!/usr/bin/env bash
# One machine, with a worker for each GPU:
#   launch/local.sh DATA --out RUN [options]
# On CPUs, set WORKERS to a number.
set -euo pipefail

unset JOB_COMPLETION_INDEX SLURM_NODEID
HEAD=localhost PORT=0 NODES=1 exec "$(dirname "$0")/node.sh" "$@"
