#!/usr/bin/env bash
# sbatch [--nodes N] [--gpus-per-node G] [--cpus-per-gpu C] slurm/evaluate.sh RUN --data DATA [options of `cpg3d evaluate`]
#SBATCH --job-name=cpg3d-evaluate
#SBATCH --gpus-per-node=1
#SBATCH --mincpus=8
#SBATCH --mem-per-gpu=32G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

source slurm/common.sh
ensure_cpus_per_gpu
launch ddp --module cpg3d evaluate "$@"
