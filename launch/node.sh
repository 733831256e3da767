#!/usr/bin/env bash
# Several machines. Run the same command on each; HEAD is one of them, by a name that all can reach:
#   HEAD=node0 NODES=4 launch/node.sh DATA --out RUN [options]
# NODES=2:4 lets the job go on with two to four machines. RUN must be shared, or on s3://.
set -euo pipefail

exec torchrun --nnodes "${NODES:?set NODES to the number of machines}" \
    --nproc-per-node "${WORKERS:-gpu}" --max-restarts "${RESTARTS:-3}" \
    --rdzv-backend c10d --rdzv-endpoint "${HEAD:?set HEAD to one of the machines}:${PORT:-29400}" \
    --rdzv-id "${JOB:-distkge}" \
    -m distkge train "$@"
