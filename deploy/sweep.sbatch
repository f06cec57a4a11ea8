#!/bin/bash
# A study as a Slurm array: one task for each trial. See docs/guides/clusters.md.
# No real cluster has run this script.
#
#   trimnorm sweep STUDY --dry-run        # prints the number of trials, N
#   sbatch --array=0-<N-1> deploy/sweep.sbatch STUDY DIR [more flags of trimnorm sweep]
#
#SBATCH --job-name=trimnorm
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=trimnorm-%A_%a.log

set -euo pipefail

if [[ $# -lt 2 || -z ${SLURM_ARRAY_TASK_ID:-} ]]; then
    echo "usage: sbatch --array=0-<N-1> sweep.sbatch STUDY DIR [FLAGS]" >&2
    exit 2
fi

# A GPU is reserved, so a task that cannot see it must fail. Without one, pass --device cpu.
# With exec, the SIGTERM sent before the time limit reaches trimnorm, which writes a checkpoint.
exec trimnorm sweep "$1" --out "$2" --trial-index "$SLURM_ARRAY_TASK_ID" \
    --device cuda --threads "${SLURM_CPUS_PER_TASK:-1}" "${@:3}"
