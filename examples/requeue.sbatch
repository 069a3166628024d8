#!/bin/bash
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Runs a command under meshdog on every task, and gets the job back after a failure:
#   sbatch --nodes=2 --ntasks-per-node=8 --time=4:00:00 requeue.sbatch python save_and_resume.py
# `meshdog run` restarts it in place, up to RESTARTS_IN_PLACE times in each run. When that is not enough,
# `meshdog requeue` requeues it without the nodes at fault, up to MAX_RESTARTS times. A bug and scancel end it.
# A script that calls watchdog.should_save() saves and stops shortly before the time limit. It needs no --signal.

# With --kill-on-bad-exit=1, Slurm would kill the other tasks as the first one exits, perhaps in the middle of a save.
exec meshdog requeue --max-requeues "${MAX_RESTARTS:-20}" -- \
  srun --kill-on-bad-exit=0 meshdog run --restarts "${RESTARTS_IN_PLACE:-3}" -- "$@"
