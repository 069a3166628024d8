"""Which commands may have a standby, and that it runs the script only once released, and as the first run did."""

import os
import shutil
import subprocess
import sys

import pytest
from harness.processes import clean_env

from watchdog.common import sockets
from watchdog.sidecar import supervisor
from watchdog.sidecar.standby import Standby, is_run_directly

SCRIPT = """import sys
was_loaded = "library" in sys.modules
import library
print(library.PLACE, was_loaded, file=open("runs", "a"))
"""


class Command:
    """Starts `python` as the supervisor does, with a copy of the boot folder, and `library` to preload."""

    def __init__(self, folder, monkeypatch, arguments=("train.py",)):
        self.folder, self.boot, self.started = folder, folder / "boot", []
        shutil.copytree(supervisor._BOOT, self.boot)
        (folder / "site").mkdir()
        (folder / "site/library.py").write_text("PLACE = 'installed'")
        (folder / "train.py").write_text(SCRIPT)
        monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
        self._words = [os.path.basename(sys.executable), *arguments]
        self.standby = Standby(self._words, ["library"], str(self.boot))

    def start(self, variables):
        env = clean_env(PYTHONPATH=f"{self.boot}:{self.folder}/site", **{sockets.UNDER_RUN: os.getpid()})
        self.started.append(subprocess.Popen(self._words, cwd=self.folder, env=env | variables, close_fds=False))
        return self.started[-1]

    def run(self):
        """Run the command to its end."""
        assert (self.standby.release() or self.start(self.standby.ask_for_report())).wait() == 0

    @property
    def runs(self):
        return (self.folder / "runs").read_text().splitlines()


@pytest.mark.parametrize(
    ("command", "python", "expected"),
    [
        ("python -u train.py", "python -u train.py", True),
        ("torchrun train.py", "/venv/python BIN/torchrun train.py", True),
        ("BIN/torchrun", "python3 BIN/torchrun", True),
        ("torchrun train.py", "python -m torch.distributed.run train.py", False),  # A wrapper of that name.
        ("python train.py", "/versions/3.11/python train.py", False),  # A shim, which is a shell script.
        ("env A=1 python train.py", "python train.py", False),
        ("BIN/torchrun", "python train.py", False),
        ("python train.py", "", False),
    ],
)
def test_only_a_python_that_is_the_command_itself(tmp_path, monkeypatch, command, python, expected):
    (tmp_path / "torchrun").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    report = "".join(f"{word}\0" for word in python.replace("BIN", str(tmp_path)).split()).encode()
    assert is_run_directly(command.replace("BIN", str(tmp_path)).split(), report) == expected


def test_a_run_that_fails_before_its_first_step_does_not_prevent_a_standby(tmp_path, monkeypatch):
    command = Command(tmp_path, monkeypatch)
    command.run()
    command.run()
    command.standby.start(command.start)
    command.run()
    assert command.runs == ["installed False", "installed False", "installed True"]


@pytest.mark.parametrize("arguments", [("train.py",), ("-m", "train")], ids=" ".join)
def test_a_module_beside_the_script_still_hides_an_installed_one(tmp_path, monkeypatch, capfd, arguments):
    command = Command(tmp_path, monkeypatch, arguments)
    (tmp_path / "library.py").write_text("PLACE = 'local'")
    command.run()
    command.standby.start(command.start)
    command.run()
    assert command.runs == ["local False"] * 2
    assert "library.py hides a module" in capfd.readouterr().err


@pytest.mark.parametrize(
    "damage", [shutil.rmtree, lambda boot: (boot / "_meshdog_boot.py").write_text("(")], ids=["removed", "cut-short"]
)
def test_the_script_never_runs_early_if_meshdog_is_reinstalled_during_the_job(tmp_path, monkeypatch, damage):
    command = Command(tmp_path, monkeypatch)
    command.run()
    damage(command.boot)
    command.standby.start(command.start)
    command.standby.forget()
    for process in command.started:
        process.wait()
    assert command.runs == ["installed False"]
