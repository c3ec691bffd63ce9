#!/bin/bash
# sbatch --nodes=2 --ntasks-per-node=4 --gres=gpu:4 run.sbatch EVEN ODD --project-dir DIR
#SBATCH --job-name=ddw
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120

# SIGUSR1 comes two minutes before the time is up. ddw then saves, and exits with 75.
srun ddw run "$@"
status=$?
if [ "$status" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
