#!/bin/bash
# Build priors as a job array, with no scheduler. Each task takes a share of the tiles.
#   sbatch --array=0-7 --gres=gpu:1 priors-array.sbatch SOURCE STORE [more flags for priors build]
# A task that is pre-empted, or a whole array submitted again, goes on where it stopped.
#SBATCH --job-name=priorsam
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

exec priorsam priors build "$1" --out "$2" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "${@:3}"
