#!/usr/bin/env bash
# A run that outlives its allocations. From the project's folder, with .venv active:
#   sbatch scripts/slurm.sh experiment=imagenet dataset.root=/data/imagenet
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=48
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# A requeued job keeps its number, so it finds its folder and goes on from the checkpoint.
run=${RUN_DIR:-runs/slurm-$SLURM_JOB_ID}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export NODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID HEAD=$head:$((20000 + SLURM_JOB_ID % 10000))

srun scripts/torchrun.sh "$@" "hydra.run.dir=$run" &
step=$!

# Two minutes before the time limit. torchrun passes SIGTERM on to the ranks, which save.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

wait "$step"
status=$?
if $out_of_time; then
  wait "$step"
  status=$?
fi

if grep -qs '"status": "finished"' "$run/summary.json" && $out_of_time; then
  exit 0
elif $out_of_time || grep -qs '"status": "interrupted"' "$run/summary.json"; then
  scontrol requeue "$SLURM_JOB_ID"
else
  exit "$status"
fi
