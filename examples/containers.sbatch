#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#
# Runs train.py in a container, in one of three ways:
#   sbatch containers.sbatch pyxis|apptainer|service IMAGE
# meshdog must be installed in the image. The key is passed in a variable, because the container may not mount
# your home folder.

[ -e ~/mesh.key ] || meshdog keygen ~/mesh.key
MESHDOG_KEY=$(cat ~/mesh.key)
export MESHDOG_KEY MESHDOG_STATE_DIR="$PWD/meshdog"

case "$1" in
  pyxis)
    srun --container-image="$2" --container-mounts="$PWD:$PWD" --container-workdir="$PWD" \
      meshdog run -- python train.py ;;
  apptainer)
    srun apptainer exec --nv "$2" meshdog run -- python train.py ;;
  service)
    # To use the node's meshdog service instead, mount the folder of its socket. train.py must call watchdog.beat().
    srun --container-image="$2" --container-mounts="/run/meshdog:/run/meshdog,$PWD:$PWD" --container-workdir="$PWD" \
      python train.py ;;
esac
