"""The last release's code, taken from git, and ways to run it beside today's."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.jobs import Job
from harness.processes import clean_env

RELEASE_COMMIT = "f177038"
ROOT = Path(__file__).parents[2]
_DESCRIBE = ROOT / "tests/data/describe_interface.py"
# The only change to the release's code. Both versions have the same package names, so this shows which one runs.
_RECORD_PID = "\nimport os as _os\n_os.close(_os.open({folder!r} + '/' + str(_os.getpid()), _os.O_CREAT))\n"


class Release:
    """An extracted copy of the release. `command` is its `meshdog` command."""

    def __init__(self, folder):
        self.folder, self._pids = folder, folder / "pids"
        self._pids.mkdir()
        for package in ("watchdog", "collectors"):
            with open(folder / package / "__init__.py", "a") as file:
                file.write(_RECORD_PID.format(folder=str(self._pids)))
        self.use_in_python = f"import sys; sys.path.insert(0, {str(folder)!r})"
        start = "import pkgutil; pkgutil.resolve_name('watchdog.cli.main:main')(prog_name='meshdog')"
        self.command = [sys.executable, "-c", f"{self.use_in_python}; {start}"]

    def was_imported_by(self, pid):
        return (self._pids / str(pid)).exists()

    def forget_exited_processes(self):
        """Drop their records, because a process that runs today's code may later get the same pid."""
        for record in self._pids.iterdir():
            if not psutil.pid_exists(int(record.name)):
                record.unlink()

    def assert_runs_in(self, daemon):
        """Assert that the daemon and its Python children, such as the NVML reader, run the release's code."""
        for process in (parent := psutil.Process(daemon.process.pid), *parent.children()):
            assert self.was_imported_by(process.pid), process.cmdline()

    def run(self, *arguments, env=None, statuses=(0,)):
        """Run the release's `meshdog` command, and return its output."""
        command = [*self.command, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(command, text=True, env=env or clean_env(), **pipes)
        output, errors = process.communicate(timeout=60)
        assert process.returncode in statuses, output + errors
        assert self.was_imported_by(process.pid)
        return output


def last_release(tmp_path_factory):
    """Return the release, which is extracted once in each pytest process. Skip the test if git cannot provide it."""
    release = _extract(tmp_path_factory.getbasetemp())
    release.forget_exited_processes()
    return release


@functools.cache
def _extract(parent):
    if not shutil.which("git"):
        pytest.skip("needs git, to extract the last release")
    git = ["git", "-c", f"safe.directory={ROOT}", "-C", ROOT]  # Root may be testing another user's clone.
    archive = subprocess.run([*git, "archive", RELEASE_COMMIT], capture_output=True)
    if archive.returncode:
        reason = archive.stderr.decode().strip()
        pytest.skip(f"needs commit {RELEASE_COMMIT}, which a shallow clone or a source archive lacks: {reason}")
    (folder := parent / "last-release").mkdir()
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", folder], input=archive.stdout, check=True)
    return Release(folder)


def describe(tree, topic, **arguments):
    """Return what describe_interface.py reports about the code in the folder `tree`."""
    command = [sys.executable, _DESCRIBE, tree, topic]
    done = subprocess.run(command, input=json.dumps(arguments), capture_output=True, text=True, env=clean_env())
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class MixedJob(Job):
    """A job in which `release_ranks` import the release's hook, and the other ranks import today's."""

    def __init__(self, folder, nodes, body, release, release_ranks, **options):
        self._release, self._release_ranks = release, list(release_ranks)
        super().__init__(folder, nodes, body, **options)
        for rank in range(self.size):
            assert release.was_imported_by(self.pid(rank)) == (rank in release_ranks)

    def _prepare_folder(self):
        super()._prepare_folder()
        trainer = self.folder / "trainer.py"
        choice = f"import os\nif int(os.environ['RANK']) in {self._release_ranks}: {self._release.use_in_python}\n"
        trainer.write_text(choice + trainer.read_text())


def lost_values(released, current, path=""):
    """Yield a line for each key or value of the JSON document `released` that is absent or different in `current`."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from lost_values(value, current[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is gone"
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        for index, pair in enumerate(zip(released, current, strict=True)):
            yield from lost_values(*pair, f"{path}[{index}]")
    elif released != current:
        yield f"{path} was {released!r}, and is now {current!r}"
