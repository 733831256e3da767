#!/usr/bin/env bash
# One machine, with a worker for each GPU:
#   launch/local.sh DATA --out RUN [options]
# On CPUs, set WORKERS to a number.
set -euo pipefail

exec torchrun --nnodes 1 --nproc-per-node "${WORKERS:-gpu}" --max-restarts "${RESTARTS:-3}" \
    --rdzv-backend c10d --rdzv-endpoint localhost:0 \
    -m distkge train "$@"
