"""The built wheel in fresh environments: beside PyPI's `watchdog`, and for a user with neither root nor torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness.processes import clean_env

CLONE = Path(__file__).parents[2]
OURS = "import watchdog; watchdog.beat(1); watchdog.phase, watchdog.abort; import watchdog.common.shm_layout"
THEIRS = "from watchdog.observers import Observer; from watchdog.events import FileSystemEventHandler"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": "/", "env": clean_env()} | options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(environment, *arguments):
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", *arguments)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which must therefore hold all that it needs."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=CLONE)
    run("tar", "--extract", "--strip-components=1", "--file", next(folder.glob("*.tar.gz")), cwd=folder)
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_hands_out_the_unit_the_config_the_dashboards_and_the_example(wheel, folder):
    shutil.unpack_archive(wheel, folder / "site", "zip")
    command = [sys.executable, "-m", "watchdog.cli", "install", "--copy-extras", folder / "extras"]
    run(*command, cwd=folder / "site")
    for name in ("systemd", "dashboards", "examples/drain_slurm_node.py"):
        run("diff", "--recursive", CLONE / name, folder / "extras" / name)


@pytest.mark.parametrize("removed", ["meshdog", "watchdog"])
@pytest.mark.parametrize("first", ["meshdog", "watchdog"])
def test_both_watchdogs_work_in_either_order_and_after_either_is_removed(wheel, folder, first, removed):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    for package in [wheel, "watchdog"][:: 1 if first == "meshdog" else -1]:
        pip(folder, "install", "--no-deps", package)
    run(folder / "bin/python", "-c", f"{OURS}; {THEIRS}")
    pip(folder, "uninstall", "--yes", removed)
    run(folder / "bin/python", "-c", OURS if removed == "watchdog" else THEIRS)


@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ["setpriv", "unshare", "ip", "/usr/bin/python3"])),
    reason="needs root, util-linux, iproute2 and a system Python, to be another user with the default ports free",
)
def test_an_ordinary_user_without_torch_runs_the_bare_daemon_status_and_the_demo(wheel, folder):
    run("/usr/bin/python3", "-m", "venv", "--without-pip", folder / "env")
    pip(folder / "env", "install", wheel)
    shutil.copy(CLONE / "examples/plain.py", folder)
    (folder / "home").mkdir()
    os.chown(folder / "home", 61003, 61003)
    script = """
        meshdog daemon & daemon=$!
        until meshdog status; do sleep 0.1; done
        export MESHDOG_JOB=plain WORLD_SIZE=3 MESHDOG_TIMEOUT_STALL=1s
        for rank in 0 1 2; do RANK=$rank python ../plain.py --folder . --hang 2 & ranks="$ranks $!"; done
        wait $ranks
        kill $daemon; wait $daemon
        meshdog explain && meshdog demo
        status=$?; rm -r /tmp/meshdog-61003; exit $status
    """
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    user = ["setpriv", "--reuid=61003", "--regid=61003", "--clear-groups", "sh", "-c", script]
    env = {"HOME": str(folder / "home"), "PATH": f"{folder}/env/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
    output = run(*isolated, *user, cwd=folder / "home", env=env, timeout=120)
    assert "No jobs on node" in output
    assert "killed  hang  plain: rank 2 " in output
    assert "torch is not installed" in output
    assert "node-1: verdict hang, blaming rank 3" in output
