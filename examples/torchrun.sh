#!/bin/sh
# Run this on each of two nodes: ./torchrun.sh NODE_RANK FIRST_HOST
# If the nodes do not share a home folder, set the same MESHDOG_KEY on both. `meshdog keygen FILE` generates one.

exec meshdog run -- torchrun --nnodes=2 --nproc-per-node=gpu --node-rank="$1" --master-addr="$2" train.py
