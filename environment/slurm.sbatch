#!/bin/bash
# Runs `dvc repro`, or the command that follows, in an allocation. launch.nodes must be the number of nodes.
#   sbatch environment/slurm.sbatch
#   sbatch --nodes=2 environment/slurm.sbatch dvc exp run -S launch.nodes=2
#   IMAGE=windtunnel.sif sbatch environment/slurm.sbatch
# Without IMAGE, submit it with the environment activated. docs/clusters.md says what to fetch first.
#SBATCH --job-name=windtunnel
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=6
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -e

export HF_HUB_OFFLINE=1 WINDTUNNEL_DEFER_TRACKING=1
inside=()
if [[ -n $IMAGE ]]; then inside=(apptainer run --nv "$IMAGE"); fi
if (($# == 0)); then set -- dvc repro; fi

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    # Slurm ends this step when the script ends.
    srun --exclude="$SLURMD_NODENAME" --nodes="$others" --ntasks="$others" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        "${inside[@]}" windtunnel join --wait 86400 &
fi
"${inside[@]}" "$@"
