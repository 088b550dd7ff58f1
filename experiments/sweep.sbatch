#!/usr/bin/env bash
# One sweep as a SLURM job array: each task trains its share of the seeds. From the repository:
#
#   srun --gres=gpu:1 ./launch.sh setup
#   sbatch --array=1-8 --gres=gpu:1 experiments/sweep.sbatch --experiment=NAME --workdir=DIR
#   ./launch.sh report DIR
#
# The array may start at 0 or at 1. To rerun only some tasks, say how many there are:
# SHARDS=8 sbatch --array=3,5 ... Options to sbatch override the memory and time below; a
# task that runs out of time checkpoints, and continues when it is submitted again.
#SBATCH --job-name=jaxdrop
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
shards=${SHARDS:-$SLURM_ARRAY_TASK_COUNT}
# Task 0 takes the last shard.
shard=$((SLURM_ARRAY_TASK_ID ? SLURM_ARRAY_TASK_ID : shards))
# exec, so that SLURM's SIGTERM reaches jaxdrop, which then checkpoints.
exec ./launch.sh run "$@" --shard="$shard/$shards"
