"""A job of plain Python processes: no torch, no launcher, no root.

meshdog daemon & sleep 2
export MESHDOG_JOB=plain WORLD_SIZE=3 MESHDOG_TIMEOUT_STALL=3s
folder=$(mktemp -d)
for rank in 0 1 2; do RANK=$rank python examples/plain.py --folder "$folder" --hang 2 & done

Rank 2 hangs after step 19. Three seconds later all three are ended, and `meshdog explain` says why.
The daemon runs on until you stop it, with `kill %1`.
"""

import argparse
import os
import time
from pathlib import Path

import watchdog


def wait_for_the_others(folder: Path, step: int, rank: int, world_size: int) -> None:
    (folder / f"{step}-{rank}").touch()
    while not all((folder / f"{step}-{other}").exists() for other in range(world_size)):
        time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", type=Path, required=True, help="an empty folder that the ranks use to synchronise")
    parser.add_argument("--hang", type=int, metavar="RANK", help="make this rank hang after step 19")
    options = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    for step in range(100):
        time.sleep(3600 if (rank, step) == (options.hang, 20) else 0.05)
        wait_for_the_others(options.folder, step, rank, world_size)
        watchdog.beat(step)
    watchdog.done()


if __name__ == "__main__":
    main()
