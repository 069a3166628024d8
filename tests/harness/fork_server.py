"""Forks ranks from one process that has imported torch, which saves seconds for each.

Its arguments name more modules to import first.
"""

import ctypes
import importlib
import json
import os
import runpy
import sys

import torch._dynamo
import torch.distributed  # noqa: F401


def serve():
    for line in sys.stdin:
        request = json.loads(line)
        reader, writer = os.pipe()
        if (middle := os.fork()) == 0:
            if (pid := os.fork()) == 0:
                os.close(reader)
                os.close(writer)
                return request
            os.write(writer, str(pid).encode())
            os._exit(0)  # The rank becomes a child of the test, which can then read its status.
        os.waitpid(middle, 0)
        print(os.read(reader, 32).decode(), flush=True)
        os.close(reader)
        os.close(writer)
    sys.exit()


while len(sys.argv) > 1:
    importlib.import_module(sys.argv.pop(1))
request = serve()
os.setsid()
if namespace := request["env"].get("TEST_NETWORK"):
    with open(namespace) as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
os.dup2(1, 2)
os.chdir(request["cwd"])
os.environ.update(request["env"])
sys.path.insert(0, request["cwd"])
runpy.run_path(request["script"], run_name="__main__")
