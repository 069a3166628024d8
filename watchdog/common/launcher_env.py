"""What launchers' variables say of a process: its place, its job, and hosts on which the job runs."""

import itertools
import re
from collections.abc import Iterator, Mapping

Env = Mapping[str, str]
MAX_HOSTS = 3  # One is enough to meet the rest.

# The nearest launcher first: under `srun torchrun`, Slurm's variables describe torchrun.
_PLACES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # A batch script has the first without the second.
)
_LOCAL_PLACES = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
)


def whole(text: str | None) -> int | None:
    text = (text or "").strip()
    return int(text) if text.isdecimal() and len(text) < 8 else None


def task(env: Env) -> tuple[str, str] | None:
    """Its place among the tasks of mpirun or srun."""
    return next(((env[rank], env[size]) for rank, size in _PLACES[2:] if rank in env and size in env), None)


def place(env: Env) -> tuple[str, str] | None:
    if "RANK" not in env and "LOCAL_RANK" in env and "NODE_RANK" in env and "WORLD_SIZE" in env:
        # Lightning. Beyond its first node, the rank depends on a number of devices that no variable gives.
        return (env["LOCAL_RANK"], env["WORLD_SIZE"]) if env["NODE_RANK"] == "0" else _task_of_size(env)
    return next(((env[rank], env[size]) for rank, size in _PLACES if rank in env and size in env), None)


def _task_of_size(env: Env) -> tuple[str, str] | None:
    found = task(env)
    return found if found is not None and found[1] == env["WORLD_SIZE"] else None


def local_place(env: Env) -> tuple[int | None, int]:
    rank, size = next((pair for pair in _LOCAL_PLACES if pair[0] in env), ("", ""))
    return whole(env.get(rank)), whole(env.get(size)) or whole(env.get("LOCAL_SIZE")) or 1


def restarts_left(env: Env) -> bool:
    return (whole(env.get("TORCHELASTIC_MAX_RESTARTS")) or 0) > (whole(env.get("TORCHELASTIC_RESTART_COUNT")) or 0)


def rendezvous(env: Env) -> tuple[str, str]:
    if env.get("MASTER_ADDR"):
        return env["MASTER_ADDR"], env.get("MASTER_PORT", "")
    return env.get("HOROVOD_GLOO_RENDEZVOUS_ADDR", ""), env.get("HOROVOD_GLOO_RENDEZVOUS_PORT", "")


def run_id(env: Env) -> str:
    """Of one mpirun or srun, for ranks that have no rendezvous to tell two runs apart by."""
    found = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or env.get("PMI_JOBID")
    return found or env.get("SLURM_STEP_ID", "")


def scheduler_job(env: Env) -> str:
    return next((env[name] for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID") if env.get(name)), "")


def hosts(env: Env) -> list[str]:
    """The first of the job's hosts, or else the one on which mpirun runs."""
    if listed := env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("TPU_WORKER_HOSTNAMES"):
        return list(itertools.islice(expand_hosts(listed), MAX_HOSTS))
    found = re.search(r"tcp://([^:;]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    return found[1].split(",")[:MAX_HOSTS] if found else []


def expand_hosts(hostlist: str) -> Iterator[str]:
    """Slurm's notation, such as gpu[008-011,020],r[1-2]n[1-4]. Lazy, since a list may be huge."""
    for name in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", hostlist):
        yield from _expand(name)


def _expand(name: str) -> Iterator[str]:
    found = re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", name)
    if found is None:
        yield name
        return
    for low, high in re.findall(r"(\d{1,18})(?:-(\d{1,18}))?", found[2]):
        for index in range(int(low), int(high or low) + 1):
            yield from (f"{found[1]}{index:0{len(low)}}{rest}" for rest in _expand(found[3]))
