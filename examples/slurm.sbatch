#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#
# Checks the nodes, then runs one torchrun on each under meshdog: sbatch slurm.sbatch

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)

srun meshdog doctor || exit
srun meshdog run -- torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=gpu \
  --rdzv-backend=c10d --rdzv-endpoint="$first:29400" --rdzv-id="$SLURM_JOB_ID" train.py
