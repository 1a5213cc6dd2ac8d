# Sourced by the job scripts, from the directory that they were submitted in.

set -euo pipefail
if [[ -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -x .venv/bin/accelerate ]] || ! command -v accelerate >/dev/null; then
  PATH=$PWD/.venv/bin:$PATH
fi
export PYTHONUNBUFFERED=1

DEFAULT_CPUS_PER_GPU=8
MIN_CPUS_PER_GPU=4

# get_slurm_field ENTITY NAME FIELD: print a numeric field of `scontrol show ENTITY NAME`, or nothing if it is absent.
get_slurm_field() {
  if [[ $(scontrol --oneliner show "$1" "$2") =~ \ $3=([0-9]+) ]]; then
    echo "${BASH_REMATCH[1]}"
  fi
}

# Requeue the job once, with DEFAULT_CPUS_PER_GPU, if it has under MIN_CPUS_PER_GPU and the user gave no CPU option.
# `#SBATCH --cpus-per-gpu` cannot be the default, because sbatch then refuses --cpus-per-task, and vice versa.
ensure_cpus_per_gpu() {
  local gpu_count=${SLURM_GPUS_ON_NODE:-0}
  local cpu_option=${SLURM_CPUS_PER_TASK:-}${SLURM_CPUS_PER_GPU:-}
  if [[ -n $cpu_option ]] || ((SLURM_CPUS_ON_NODE >= gpu_count * MIN_CPUS_PER_GPU)); then
    return
  fi
  # CPUEfctv excludes the cores that are reserved for the system. Slurm has it from version 22.05.
  local node_cpu_count
  node_cpu_count=$(get_slurm_field node "$SLURMD_NODENAME" CPUEfctv)
  node_cpu_count=${node_cpu_count:-$(get_slurm_field node "$SLURMD_NODENAME" CPUTot)}
  local cpu_count=$((gpu_count * DEFAULT_CPUS_PER_GPU))
  cpu_count=$((cpu_count < node_cpu_count ? cpu_count : node_cpu_count))
  if ((cpu_count <= SLURM_CPUS_ON_NODE)); then
    return
  fi
  echo "warning: the job has $SLURM_CPUS_ON_NODE cores for $gpu_count GPUs; submit it with --cpus-per-gpu" >&2
  if ((${SLURM_RESTART_COUNT:-0} > 0)); then
    return
  fi
  # Only a pending job can be updated, so this shell must outlive the SIGTERM that the requeue sends.
  local previous_trap
  previous_trap=$(trap -p TERM)
  trap '' TERM
  if scontrol requeue "$SLURM_JOB_ID"; then
    echo "requeueing job $SLURM_JOB_ID with $cpu_count cores a node"
    scontrol update JobId="$SLURM_JOB_ID" MinCPUsNode="$cpu_count" StartTime=now+10
    exit 0
  fi
  eval "${previous_trap:-trap - TERM}"
}

# launch LAUNCHER ARGS...: become an srun that has `accelerate launch ARGS` start a rank for each GPU of each node.
launch() {
  local launcher=$1
  shift
  [[ -f $launcher ]] || launcher=launchers/$launcher.yaml
  local first_node
  first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
  # A step inherits the GPU count that the job requested. With --exclusive or --gres, the job is allocated more.
  # The inner shell reads SLURM_NODEID, which differs from node to node.
  exec srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --cpu-bind=none --kill-on-bad-exit=1 \
    ${SLURM_GPUS_ON_NODE:+--gpus-per-node="$SLURM_GPUS_ON_NODE"} \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "$launcher" --quiet \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes $((SLURM_JOB_NUM_NODES * ${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}})) \
    --main_process_ip "${MASTER_ADDR:-$first_node}" \
    --main_process_port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    "$@"
}
