"""Runs `python -m LAUNCHER ...` with torch imported once, instead of in each of a job's six processes.

`warm.py LAUNCHER ARGUMENTS...` runs one launcher. With no argument, it forks one for each line of JSON on stdin.
The launcher's code is unchanged, and its ranks are its own children, which exit as any interpreter does.
"""

import gc
import inspect
import json
import os
import runpy
import subprocess
import sys
import tempfile

import torch._dynamo  # noqa: F401  DDP imports it.

RANKS_PER_LAUNCHER = 2


def replace_environment(env: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None


def serve() -> list[str]:
    """Fork a launcher for each request on stdin. Only the child returns, with the launcher's arguments."""
    print("ready", flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if (pid := os.fork()) == 0:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
            os.dup2(1, 2)
            os.chdir(request["cwd"])
            replace_environment(request["env"])
            return request["arguments"]
        print(pid, flush=True)
    sys.exit()


def become_rank(pipe: int) -> None:
    """Wait for a rank's arguments and environment on the pipe, and then run that rank."""
    gc.collect()  # Copy the shared pages now. Otherwise the collection at exit would, and the exit is timed.
    with open(pipe) as file:
        request = json.loads(file.readline())
    if request["new_session"]:
        os.setsid()
    replace_environment(request["env"])
    sys.argv = request["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def fork_spares() -> list[tuple[int, int]]:
    """Fork the future ranks, before the launcher has threads, sockets or handlers. Return their pids and pipes."""
    spares: list[tuple[int, int]] = []
    for _ in range(RANKS_PER_LAUNCHER):
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            for descriptor in (writer, *(earlier for _, earlier in spares)):
                os.close(descriptor)
            become_rank(reader)
        os.close(reader)
        spares.append((pid, writer))
    return spares


def hand_ranks_to(spares: list[tuple[int, int]]) -> None:
    """Patch subprocess.Popen so that the launcher gets a spare process whenever it starts a rank."""
    execute = subprocess.Popen._execute_child

    def execute_or_hand_over(popen: subprocess.Popen, *arguments: object) -> None:
        call = inspect.signature(execute).bind(popen, *arguments).arguments
        if list(call["args"][:2]) != [sys.executable, "-u"]:
            execute(popen, *arguments)
            return
        popen.pid, pipe = spares.pop(0)
        popen._child_created = True
        request = {"argv": call["args"][2:], "env": call["env"], "new_session": call["start_new_session"]}
        with open(pipe, "w") as file:
            print(json.dumps(request), file=file)

    subprocess.Popen._execute_child = execute_or_hand_over


if __name__ == "__main__":
    sys.argv = sys.argv[1:] or serve()
    hand_ranks_to(fork_spares())
    gc.freeze()  # A real launcher has imported less, and this one should be no slower to exit.
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
