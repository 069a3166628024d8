"""Names a job that its user has not named: after its job in the scheduler, or else after its script."""

import re
import sys

from watchdog.common.launcher_env import Env

_SCHEDULER_VARIABLES = ("SLURM_JOB_NAME", "PBS_JOBNAME", "LSB_JOBNAME")
# Schedulers name a job after its command by default, and that is often one that every job runs.
_SAYS_NOTHING = re.compile(
    r"(python|pypy)[\d.]*|(ba|z|da|t?c)?sh|env|time|numactl|meshdog|torchrun|accelerate|deepspeed|horovodrun"
    r"|mpi(run|exec)|srun|sbatch|wrap|interactive|no-shell|STDIN|NONAME|uv|poetry|pixi|conda|(micro)?mamba"
    r"|apptainer|singularity|enroot|shifter|docker|podman"
)
_GENERATED_RUN_ID = re.compile(r"none|default|\d+|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_NOT_SCRIPTS = (".", "-", "-c", "-m", "default_worker.py")  # The last is what each of Ray's workers runs.


def from_launcher(env: Env) -> str:
    """Return the name that the job has in its scheduler or its torchrun, unless that is only a default."""
    names = [name for variable in _SCHEDULER_VARIABLES if is_telling(name := env.get(variable, ""))]
    return names[0] if names else run_id if is_chosen(run_id := env.get("TORCHELASTIC_RUN_ID", "")) else ""


def is_telling(name: str) -> bool:
    """Return whether a scheduler's name for a job tells it from other jobs."""
    return bool(name) and not _SAYS_NOTHING.fullmatch(name.rpartition("/")[2])


def is_chosen(run_id: str) -> bool:
    """Return whether torchrun's --rdzv-id is a name, and not a random or serial number."""
    return bool(run_id) and not _GENERATED_RUN_ID.fullmatch(run_id)


def of_script(program: str) -> str:
    """Return the name for a script's path or a module's name, or "" if it is neither."""
    name = program.removesuffix("/__main__.py").rstrip("/").rpartition("/")[2]
    return "" if name in _NOT_SCRIPTS else name.removesuffix(".__main__")


def of_this_process() -> str:
    """Return the name of the script or module that this process runs. A spawned child gives its parent's."""
    try:
        main, first = vars(sys.modules["__main__"]), (sys.argv or [""])[0]
        if first == "-m":  # Python is still importing the module's package.
            return of_script(sys.orig_argv[-len(sys.argv)].removeprefix("-m"))
        # Under a profiler or torchrun's --run-path, `__main__` is the tool, and only `argv` names the script.
        if (spec := main.get("__spec__")) is not None and spec.origin == first and spec.name != "__main__":
            return of_script(spec.name)
        return of_script(first) or of_script(main.get("__file__", "").removesuffix("<stdin>"))
    except Exception:  # A script may put anything there.
        return ""
