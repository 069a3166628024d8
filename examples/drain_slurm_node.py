#!/usr/bin/env python3
"""Drains the Slurm node whose GPU has failed, so that the next job is not scheduled on it.

To use it, add this to meshdog's config file:

[[commands]]
run = ["/usr/local/sbin/drain_slurm_node.py"]
kinds = ["gpu_fault"]

To return the node to service, run `scontrol update NodeName=NAME State=RESUME`.
"""

import json
import re
import subprocess
import sys


def drain(node: str, reason: str) -> bool:
    """Drain one node, and return whether that worked."""
    # Reject ALL, lists and ranges, because scontrol would drain many nodes for those.
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", node) or node.upper().partition(".")[0] == "ALL":
        print(f"{node!r} is not the name of one node; set `node` in meshdog's config to Slurm's name for it")
        return False
    for name in dict.fromkeys((node, node.partition(".")[0])):  # Slurm often knows only the short name.
        if (
            subprocess.run(["scontrol", "update", f"NodeName={name}", "State=DRAIN", f"Reason={reason}"]).returncode
            == 0
        ):
            print(f"drained {name}")
            return True
    return False


def main() -> int:
    incident = json.load(sys.stdin)
    if incident["kind"] != "gpu_fault" or incident["action"] != "killed" or incident["test"]:
        print("nothing drained: no job was ended for a GPU fault")
        return 0
    reason = f"meshdog: gpu_fault, see meshdog explain {incident['id']}"
    drained = [drain(node, reason) for node in incident["culprit_nodes"]]
    return 0 if all(drained) else 1


if __name__ == "__main__":
    sys.exit(main())
