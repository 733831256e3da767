#!/usr/bin/env bash
# Several machines. Run the same command on each; HEAD is one of them, by a name that all can reach:
#   HEAD=node0 NODES=4 launch/node.sh DATA --out RUN [options]
# NODES=2:4 lets the job go on with two to four machines. RUN must be shared, or on s3://.
set -euo pipefail

# Without this, a node that replaces another never learns where the workers meet.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# The seconds that workers have to save, after a signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}
# Kubernetes and Slurm say which node is the first. Its name may not resolve yet, or to another address.
index=${JOB_COMPLETION_INDEX:-${SLURM_NODEID:-}}
export PET_RDZV_CONF="read_timeout=600${index:+,is_host=$((index == 0))}${PET_RDZV_CONF:+,$PET_RDZV_CONF}"
# A worker reports a user's mistake with SIGUSR1, so that it is not tried again.
export DISTKGE_LAUNCHER=$$

nodes=${NODES:?set NODES to the number of machines}
head=${HEAD:?set HEAD to one of the machines}
torchrun --nnodes "$nodes" --nproc-per-node "${WORKERS:-gpu}" --max-restarts "${RESTARTS:-3}" \
    --rdzv-backend c10d --rdzv-endpoint "$head:${PORT:-29400}" --rdzv-id "${JOB:-distkge}" \
    -m distkge train "$@" &
agent=$!

mistake=
trap 'trap "" USR1; mistake=2; kill "$agent" 2> /dev/null || true' USR1
trap 'kill "$agent" 2> /dev/null || true' TERM INT HUP
while true; do # a signal ends the wait before the agent has ended
    wait "$agent" && status=0 || status=$?
    kill -0 "$agent" 2> /dev/null || exit "${mistake:-$status}"
done
