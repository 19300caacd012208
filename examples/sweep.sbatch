#!/usr/bin/env bash
# Five seeds on machines that may be pre-empted: sbatch examples/sweep.sbatch [more flags]
# A requeued job runs the same command, and --resume auto continues from the last update.
#SBATCH --job-name=esper
#SBATCH --array=1-5
#SBATCH --cpus-per-task=4
#SBATCH --mem=4G
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# exec, so that Slurm's SIGTERM reaches Python itself.
exec python -m ppo_lstm_factored \
  --seed "$SLURM_ARRAY_TASK_ID" \
  --run-dir "runs/sweep_${SLURM_ARRAY_JOB_ID}/seed_${SLURM_ARRAY_TASK_ID}" \
  --resume auto \
  "$@"
