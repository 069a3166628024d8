#!/bin/sh
# Runs a torch.distributed or Horovod script on two hosts: ./mpirun.sh FIRST_HOST SECOND_HOST
# MESHDOG_PEERS is needed only if no rank runs on the host where you start mpirun.
# With Horovod's own launcher: horovodrun -np 16 -H a:8,b:8 meshdog run --peer a -- python train.py

exec mpirun --host "$1:8,$2:8" -x MESHDOG_PEERS="$1" -x PATH meshdog run -- python train.py
