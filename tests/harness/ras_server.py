"""A stand-in for NCCL's RAS thread, to be run inside a rank. It notes each command in the file `ras-commands`."""

import json
import os
import socket
import threading

TEXT = """NCCL version 2.26.2 compiled with CUDA 12.8
CUDA runtime version 12080, driver version 12080

Job summary
===========

  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      2          2            1          4        4

Communicators... (2.01s)
=============

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         2         2         2         4         4   RUNNING  INCOMPLETE,MISMATCH

Errors
======

DEAD
  1 job process is considered dead (unreachable via the RAS network)
  Process 977 on node 10.0.0.12 managing GPU 0

#0-0 (005be1c0ffee0042) INCOMPLETE
  Missing communicator data from 1 rank
  Rank 2 -- GPU 0 (NVML 3) managed by process 977 on node 10.0.0.12

Warnings
========

TIMEOUT
  Encountered 1 communication timeout while gathering communicator data

#0-0 (005be1c0ffee0042) MISMATCH
  Communicator ranks have different AllReduce operation counts
  2 ranks have launched up to operation 841
  Rank 1 has launched up to operation 840 -- GPU 1 managed by process 4102 on node 10.0.0.11
"""


def _rank(number, all_reduces, async_error=0):
    status = {"init_state": 0, "async_error": async_error}
    status |= {"finalize_called": False, "destroy_flag": False, "abort_flag": False}
    counts = {"Broadcast": 2, "AllReduce": all_reduces}
    return {"rank": number, "host": "10.0.0.11", "pid": 4101 + number, "status": status, "collective_counts": counts}


_MISSING = {"rank": 2, "host": "10.0.0.12", "pid": 977, "status": {"unresponsive": True, "considered_dead": False}}
_COMMUNICATOR = {"hash": "0x5be1c0ffee0042", "ranks": [_rank(0, 841), _rank(1, 840), _rank(3, 841, 6)]}
JSON = json.dumps(
    {
        "nccl_version": "2.29.7",
        "communicators": [_COMMUNICATOR | {"missing_ranks": [_MISSING]}],
        "ras": {"timeouts_count": 1},
    },
    indent=2,
)


def serve(knows_json=True, on_query=lambda: None, address=None):
    port = int((address or os.environ["NCCL_RAS_ADDR"]).split(":")[1])
    listener = socket.create_server(("127.0.0.1", port), reuse_port=True)

    def answer(stream):
        report = TEXT
        for command in map(str.strip, stream):
            with open("ras-commands", "a") as file:
                print(command, file=file)
            if command.endswith("STATUS"):
                on_query()
                return print(report, file=stream, flush=True)
            if knows_json and command == "SET FORMAT json":
                report = JSON
            known = command.startswith("TIMEOUT") or report is JSON
            reply = "SERVER PROTOCOL 2" if command.startswith("CLIENT") else "OK" if known else "ERROR: Unknown command"
            print(reply, file=stream, flush=True)
        return None

    def run():
        while True:
            with listener.accept()[0] as connection, connection.makefile("rw") as stream:
                answer(stream)

    threading.Thread(target=run, daemon=True).start()
