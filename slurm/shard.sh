#!/usr/bin/env bash
# sbatch [--array 0-N] slurm/shard.sh SOURCE ROOT --out DATA [options of `python -m cpg3d.shard`]
# sbatch [--array 0-N] --gpus-per-node 1 slurm/shard.sh priors DATA partitions the retriever's feature extraction likewise.
# Each task converts one partition of the shapes. A dependent final job, with the sbatch options in FINISH, converts
# the remaining shapes, writes the dataset and ranks the priors. If sbatch rejects those options, it runs without a GPU.
#SBATCH --job-name=cpg3d-shard
#SBATCH --array=0-15
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00

source slurm/common.sh
task_index=$(((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN) / SLURM_ARRAY_TASK_STEP % SLURM_ARRAY_TASK_COUNT))
cpu_job_options="--cpus-per-task=8 --time=04:00:00"

# submit_final_job OPTIONS ARGS...: submit `python -m cpg3d.shard ARGS`, to start when the array has ended.
submit_final_job() {
  local options
  read -ra options <<<"$1"
  shift
  sbatch --job-name=cpg3d-finish --dependency="afterany:$SLURM_ARRAY_JOB_ID" --partition="$SLURM_JOB_PARTITION" \
    ${SLURM_JOB_ACCOUNT:+--account="$SLURM_JOB_ACCOUNT"} "${options[@]}" /dev/stdin "$@" \
    <<<$'#!/usr/bin/env bash\nexec python -m cpg3d.shard "$@"'
}

status=0
if [[ $SLURM_ARRAY_TASK_ID == "$SLURM_ARRAY_TASK_MIN" ]] &&
  ! submit_final_job "${FINISH:---gpus-per-node=1 $cpu_job_options}" "$@"; then
  echo "the last job was refused, so it is submitted without a GPU; FINISH can name another partition" >&2
  submit_final_job "$cpu_job_options" "$@" || status=1
fi
python -m cpg3d.shard "$@" --task "$task_index/$SLURM_ARRAY_TASK_COUNT"
if [[ $status != 0 ]]; then
  echo "error: no last job could be submitted. When the array has ended, run: python -m cpg3d.shard ${*@Q}" >&2
fi
exit "$status"
