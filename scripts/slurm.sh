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

# torchrun would kill the ranks 30 seconds after SIGTERM. This gives them the whole notice above.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120}

# In an array, one element's SLURM_JOB_ID also stands for the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

# A requeued job keeps its number, so it finds its folder and resumes from the checkpoint.
run=${RUN_DIR:-runs/slurm-$SLURM_JOB_ID}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export NODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID HEAD=$head:$((20000 + SLURM_JOB_ID % 10000))

last_save() { stat --format=%y "$run/checkpoints/last.pt" 2>/dev/null; }
has_status() { grep -qs "\"status\": \"$1\"" "$run/summary.json"; }
saved_before=$(last_save)

# Two minutes before the time limit. torchrun passes SIGTERM on to the ranks, which save.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$job"' USR1

# Before Slurm 23.11, srun does not take the job's --cpus-per-task by itself.
srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} \
  scripts/torchrun.sh "$@" "hydra.run.dir=$run" &
step=$!
wait "$step"
status=$?
if $out_of_time; then
  wait "$step"
  status=$?
fi

# Only an allocation that has saved something is followed by another. One that fails at start-up
# leaves the summary of the one before, and would otherwise come back without end.
if [ "$(last_save)" = "$saved_before" ]; then
  exit "$status"
elif has_status finished; then
  exit 0
elif $out_of_time || has_status interrupted; then
  scontrol requeue "$job"
else
  exit "$status"
fi
