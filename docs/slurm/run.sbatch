#!/bin/bash
# One GPU:     sbatch run.sbatch EVEN ODD --project-dir DIR
# Eight GPUs:  sbatch --nodes=2 --ntasks-per-node=4 --gres=gpu:4 run.sbatch EVEN ODD --project-dir DIR
# Add your cluster's --partition and --account in the same way.
#SBATCH --job-name=ddw
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=4G
#SBATCH --time=2:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

# SIGUSR1 comes two minutes before the time is up. ddw then saves, and exits with 75.
# From SLURM 22.05 to 23.02, srun does not take --cpus-per-task from the lines above.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" ddw run "$@"
status=$?
if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
