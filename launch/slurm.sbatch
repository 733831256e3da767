#!/usr/bin/env bash
# From the repository's root, with distkge's environment active:
#   sbatch --nodes 4 launch/slurm.sbatch DATA --out RUN [options]
# Submit it again to resume. The signal gives the run time to save before its limit.
#SBATCH --job-name distkge
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --mem 0
#SBATCH --signal TERM@120
#SBATCH --requeue
set -euo pipefail

HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export HEAD NODES=$SLURM_JOB_NUM_NODES JOB=$SLURM_JOB_ID
srun --cpus-per-task "$SLURM_CPUS_ON_NODE" launch/node.sh "$@"
