"""The command of `meshdog run` starts, and ends its shell's loop, as it would without meshdog."""

import ast
import os
import pty
import select
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness.processes import clean_env, wait_for
from harness.sidecars import RUN, Launch

import watchdog.sidecar

PYTHON = sys.executable
INTERRUPTIBLE = ["env", "--default-signal=INT"]  # A shell starts background commands with SIGINT ignored.
REPORT = """
    grep -E '^(Sig(Blk|Ign)|Umask|NoNewPrivs)' /proc/self/status; cat /proc/self/limits
    for fd in 0 1 2 3 4 5 6 7 8 9; do [ -e /proc/$$/fd/$fd ] && echo $fd; done
    env | grep -vE '^(_|_?MESHDOG_[A-Z_]*|PYTHONPATH|TORCH_FR_BUFFER_SIZE)=' | sort
"""
OLD_PYTHONS = [found for version in ("2.7", "3.6", "3.7", "3.8", "3.9") if (found := shutil.which(f"python{version}"))]


@pytest.mark.parametrize(
    "before",
    [
        "unset LANG LC_ALL LC_CTYPE",
        "unset LC_ALL; export LC_CTYPE=C",
        "trap '' HUP INT USR1 CHLD",
        "ulimit -Sn 200; umask 027; exec 7</dev/null",
        "exec <&-",
        "exec >&-",
        "exec 2>&-",
        "exec <&- >&- 2>&-",
    ],
)
def test_the_command_inherits_what_it_would_without_meshdog_and_is_watched(folder, before):
    launch = Launch(folder, "import watchdog; watchdog.beat(1); 1 / 0", MESHDOG_NVML="wrong")

    def report(*prefix):
        signals = ["cp", "/proc/self/status", "status"]  # Not through a shell, which would reset some signals.
        for command in (signals, ["sh", "-c", f"({REPORT}) > report; {PYTHON} train.py </dev/null >/dev/null 2>&1"]):
            status = launch.start("bash", "-c", f'{before}; exec "$@"', "-", *prefix, *command, node="n").statuses()[-1]
        masks = [line for line in launch.read("status").splitlines() if line.startswith(("SigBlk", "SigIgn"))]
        (launch.folder / "status").unlink()
        return status, masks, launch.read("report")

    assert report(*RUN) == (75, *report()[1:])


def test_a_pipe_ends_when_the_command_closes_it(folder):
    reader, writer = os.pipe()
    command = [*RUN, "bash", "-c", f"exec >&- {writer}>&- sleep 600"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, pass_fds=[writer], env=clean_env(**Launch(folder).env))
    os.close(writer)
    with open(reader) as extra, process.stdout:
        for pipe in (extra, process.stdout):
            assert select.select([pipe], [], [], 60)[0]
    assert process.poll() is None


@pytest.mark.parametrize("closed", ["<&-", "2>&-"])
def test_a_trainer_with_a_closed_stream_starts_a_sidecar_that_holds_its_lock(folder, closed):
    script = """
        import fcntl, os, watchdog.hook.start_sidecar
        watchdog.hook.start_sidecar.ensure_sidecar()
        try:
            fcntl.flock(open(os.environ["MESHDOG_SOCKET"] + ".start"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SystemExit(7)
    """
    assert Launch(folder, script).start("sh", "-c", f"exec {PYTHON} train.py {closed}").statuses() == [7]


def loop_on_a_terminal(launch, command):
    """Return the terminal of a shell that runs the command twice."""
    terminal, theirs = pty.openpty()
    loop = f"for trial in 1 2; do echo $trial >> trials; {shlex.join([*RUN, *command])}; done"
    launch.start(*INTERRUPTIBLE, "setsid", "sh", "-c", f'exec bash -c "$0" < {os.ttyname(theirs)}', loop)
    launch.read("trials")
    os.close(theirs)
    return terminal


def assert_ctrl_c_stops_it(launch, terminal):
    os.write(terminal, b"\x03")
    shell = launch.processes[0]
    launch.wait(lambda: shell.poll() is not None or "2" in launch.read("trials"), "the first trial to end")
    assert (shell.poll(), launch.read("trials")) == (-signal.SIGINT, "1\n"), launch.log()
    os.close(terminal)


@pytest.mark.parametrize("step", ["time.sleep(0.05)", "watchdog.beat(), time.sleep(0.05)"])
def test_ctrl_c_stops_a_shell_loop(folder, step):
    launch = Launch(folder, f"import time, watchdog\nwhile True: {step}; open('up', 'a').write('up')")
    terminal = loop_on_a_terminal(launch, [PYTHON, "train.py"])
    launch.read("up")
    assert_ctrl_c_stops_it(launch, terminal)


def test_ctrl_c_while_the_sidecar_starts_reaches_the_command(folder):
    os.mkfifo(config := folder / "config")
    launch = Launch(folder, MESHDOG_CONFIG=config)
    terminal = loop_on_a_terminal(launch, ["sleep", "600"])
    with open(config, "w"):  # The sidecar has opened the pipe, and blocks until it is closed.
        os.write(terminal, b"\x03")
        (supervisor,) = psutil.Process(launch.processes[0].pid).children()
        wait_for(
            lambda: "ShdPnd:\t0000000000000002" in Path(f"/proc/{supervisor.pid}/status").read_text(), "the signal"
        )
    launch.wait(lambda: launch.processes[0].poll() is not None, "the loop to end", timeout=60)
    assert launch.read("trials") == "1\n"


def test_ctrl_c_while_the_sidecar_outlasts_the_command_stops_the_loop_too(folder):
    script = "import time, watchdog\nwhile True: watchdog.beat(), time.sleep(0.05), open('up', 'a').write('up')"
    launch = Launch(folder, script)
    orphan = f"echo $$ > command; env --default-signal=INT {PYTHON} train.py & until [ -s up ]; do sleep 0.05; done"
    terminal = loop_on_a_terminal(launch, ["sh", "-c", orphan])
    launch.wait(lambda: not psutil.pid_exists(int(launch.read("command"))), "the command to end")
    assert_ctrl_c_stops_it(launch, terminal)


@pytest.mark.parametrize(("name", "status"), [("INT", -signal.SIGINT), ("TERM", 143), ("KILL", 137)])
def test_meshdog_run_dies_only_of_sigint_and_a_shell_sees_128_plus_the_signal(folder, name, status):
    command = [*INTERRUPTIBLE, *RUN, "sh", "-c", f"kill -{name} $$"]
    launch = Launch(folder).start(*command).start("sh", "-c", '"$@"; exit $?', "-", *command)
    assert launch.statuses() == [status, 128 + signal.Signals[f"SIG{name}"]]


def test_the_file_that_every_python_runs_has_no_syntax_that_python_2_lacks():
    tree = ast.parse((Path(watchdog.sidecar.__file__).with_name("boot") / "sitecustomize.py").read_text())
    later = (ast.ImportFrom, ast.FunctionDef, ast.AnnAssign, ast.NamedExpr, ast.JoinedStr, ast.Starred)
    assert not [node for node in ast.walk(tree) if isinstance(node, later)]


@pytest.mark.parametrize("python", [PYTHON, *OLD_PYTHONS])
def test_any_python_on_the_path_starts_silently_and_runs_the_sites_own_module(folder, python):
    if subprocess.run([python, "-c", ""], capture_output=True).returncode:
        python = PYTHON  # A version manager's stub for a Python that is not installed.
    (folder / "sitecustomize.py").write_text("ANSWER = 42")
    launch = Launch(folder, "import sitecustomize; print(sitecustomize.ANSWER)")
    clone = Path(watchdog.sidecar.__file__).parents[2]
    launch.start(*RUN, python, "-B", "train.py", PYTHONPATH=f"{folder}:{clone}").statuses()
    launch.start(*RUN, python, "-B", "-c", "print(7)", PYTHONPATH=clone, PYTHONWARNINGS="default")
    assert (launch.statuses(), launch.log()) == ([0, 0], "42\n7\n")
