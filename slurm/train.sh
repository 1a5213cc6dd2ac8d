#!/usr/bin/env bash
# sbatch [--nodes N] [--gpus-per-node G] [--cpus-per-gpu C] slurm/train.sh [CONFIG] [key=value ...]
# It saves and requeues itself before the time limit and on preemption. docs/clusters.md lists its variables.
#SBATCH --job-name=cpg3d
#SBATCH --gpus-per-node=1
#SBATCH --mincpus=8
#SBATCH --mem-per-gpu=32G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# A signal becomes a file, which the ranks find even if they had not started when it came.
export CPG3D_STOP_FILE=$PWD/.cpg3d-stop-$SLURM_JOB_ID
rm -f "$CPG3D_STOP_FILE"
trap 'touch "$CPG3D_STOP_FILE"' USR1 TERM
trap 'rm -f "$CPG3D_STOP_FILE"' EXIT
source slurm/common.sh
ensure_cpus_per_gpu

# Preemption sends SIGTERM to the launcher, which kills the ranks after this many seconds (torch's default is 30).
# The same timeout applies to the remaining ranks when one has failed, so it is not unlimited.
MIN_SHUTDOWN_TIMEOUT=300
grace_time=$(get_slurm_field partition "$SLURM_JOB_PARTITION" GraceTime)
shutdown_timeout=$((grace_time > MIN_SHUTDOWN_TIMEOUT ? grace_time : MIN_SHUTDOWN_TIMEOUT))
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-$shutdown_timeout}

config=res128
if [[ $# -gt 0 && $1 != *=* ]]; then
  config=$1
  shift
fi

launch "${LAUNCHER:-ddp}" --module cpg3d.train --config "$config" "$@" &
step=$!
# A trapped signal ends `wait` early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

# A cancelled job is no longer RUNNING, and a run that has finished removes the stop file.
job=$(scontrol --oneliner show job "$SLURM_JOB_ID")
if [[ $job == *" JobState=RUNNING "* ]]; then
  if [[ $status == 0 && -e $CPG3D_STOP_FILE || $status != 0 && $job =~ \ PreemptTime=[0-9] ]]; then
    echo "requeueing job $SLURM_JOB_ID"
    rm -f "$CPG3D_STOP_FILE"
    trap - USR1 TERM
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
