#!/bin/bash
# sbatch deploy/slurm/example.sbatch SCRIPT [ARGS...]
#
# Submit it from an environment in which `asyncluster` is on PATH. Flags given to sbatch override these.
#SBATCH --job-name=asyncluster
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
##SBATCH --gpus-per-node=1

# Since Slurm 22.05, srun does not inherit --cpus-per-task. Checkpoints in the store outlast the job.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" asyncluster run --store checkpoints "$@"
