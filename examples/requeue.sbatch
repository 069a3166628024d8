#!/bin/bash
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Runs a command under meshdog on every task, and requeues the job after a verdict that allows a retry:
#   sbatch --nodes=2 --ntasks-per-node=8 requeue.sbatch python train.py

srun meshdog run -- "$@"
status=$?

# 75 means that meshdog ended the job and allows a retry.
if [ "$status" = 75 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 3 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
