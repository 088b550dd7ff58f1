#!/usr/bin/env bash
# One sweep as a SLURM job array: each task trains its share of the seeds. From the repository:
#
#   ./launch.sh setup
#   sbatch --array=1-8 --gres=gpu:1 experiments/sweep.sbatch --experiment=NAME --workdir=DIR
#   ./launch.sh report DIR
#
# To rerun only some tasks, say how many there are: SHARDS=8 sbatch --array=3,5 ...
#SBATCH --job-name=jaxdrop
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
# exec, so that SLURM's SIGTERM reaches jaxdrop, which then checkpoints.
exec ./launch.sh run "$@" --shard="$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
