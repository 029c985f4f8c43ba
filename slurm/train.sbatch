#!/bin/bash
# One run over several nodes with plain `accelerate launch`, without submitit.
#
#   sbatch slurm/train.sbatch RUN_DIR [--config NAME] [key=value ...]
#   sbatch --nodes=4 --gpus-per-node=8 slurm/train.sbatch runs/dual --config dual
#
# Submit it from an activated environment, after `qa-dist prepare`. Near the time limit the run
# saves a checkpoint, and the job requeues itself and resumes.
#
#SBATCH --job-name=qa_dist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=12G
#SBATCH --time=4:00:00
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

out=${1:?usage: sbatch slurm/train.sbatch RUN_DIR [key=value ...]}
job=(python -m qa_dist.jobs.slurm.standalone_job)
started_at=$(date +%s)
status=0
trap : TERM # so that the last lines also run after a preemption
srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "${job[@]}" launch "$out" "${@:2}" || status=$?
"${job[@]}" requeue "$out" "$started_at"
exit "$status"
