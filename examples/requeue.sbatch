#!/bin/bash
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Runs a command under meshdog on every task, and requeues the job when it exits with 75:
#   sbatch --nodes=2 --ntasks-per-node=8 --time=4:00:00 requeue.sbatch python save_and_resume.py
# A script that calls watchdog.should_save() saves and stops shortly before the time limit. It needs no --signal.

trap 'signalled=1' TERM

# If Slurm killed the other tasks as the first one exits, srun would return their status and not 75.
srun --kill-on-bad-exit=0 meshdog run -- "$@"
status=$?

# Slurm has ended the job itself. After scancel it must stay ended, and preemption has its own rules for requeueing.
if [ -n "$signalled" ] && [ "$(squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format=%r)" != TimeLimit ]; then
  exit "$status"
fi

# 75 means that the job saved and stopped, or that meshdog ended it and allows a retry. Both count as a restart.
if [ "$status" = 75 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_RESTARTS:-20}" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
