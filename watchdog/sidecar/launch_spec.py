"""Reading a `Launch` from the command line and the launcher's variables, and choosing the sidecar's ports."""

import argparse
import hashlib
import os
import random
from collections.abc import Mapping, Sequence
from typing import NoReturn

from watchdog.common import job_names, launcher_env
from watchdog.common.launcher_env import parse_count
from watchdog.core.processes.command_lines import is_torchrun, script_in, torchrun_arguments
from watchdog.core.startup.launch import Launch

PORTS = range(21000, 21512)
_PORTS_PER_JOB = 64
_OPTIONS_WITH_VALUES = (
    "nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf max-restarts monitor-interval start-method"
    " event-log-handler role log-dir redirects tee local-ranks-filter duplicate-stdout-filters duplicate-stderr-filters"
    " node-rank master-addr master-port local-addr logs-specs numa-binding signals-to-handle shutdown-timeout"
)


def candidate_ports(env: Mapping[str, str], rendezvous: int | None = None) -> tuple[int, ...]:
    """Return the ports that this job's sidecars try, in order, leaving out the job's rendezvous port.

    Every node must get the same list, so the seed has only values that do not depend on a node's command.
    """
    seed = repr((os.geteuid(), env.get("MESHDOG_JOB"), env.get("SLURM_JOB_ID")))
    ports, rng = list(PORTS), random.Random(seed)
    chosen = sorted(ports, key=lambda _: rng.random())[:_PORTS_PER_JOB]  # Only random() is stable across Pythons.
    return tuple(port for port in chosen if port not in (rendezvous, parse_count(env.get("MASTER_PORT"))))


def read_launch(command: Sequence[str], env: Mapping[str, str]) -> Launch:
    """Describe the launch from torchrun's options if there are any, and otherwise from the scheduler's variables."""
    options = _torchrun_options(command, env)
    name = _job_name(command, env, options or {})
    scope = [env.get(variable) for variable in ("MESHDOG_JOB", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")]
    index, count = map(parse_count, launcher_env.task_index_and_count(env) or ("0", "1"))
    hosts = tuple(launcher_env.hosts(env))
    if options is None:
        hosts = (*filter(None, [env.get("MASTER_ADDR")]), *hosts)
        return Launch(name, _label(*scope, launcher_env.run_id(env)), hosts, count or 1, count or 1, index)
    low, _, high = options.get("nnodes", "1").partition(":")
    min_launchers, max_launchers = parse_count(low) or 1, parse_count(high or low) or 1
    static = options.get("rdzv_backend", "static") == "static"
    master = f"[{options.get('master_addr', '127.0.0.1')}]:{options.get('master_port', '')}"
    host, port = _split_endpoint(options.get("rdzv_endpoint") or master)
    index = parse_count(options.get("node_rank", "0")) if static else None
    nproc = parse_count(options.get("nproc_per_node", "1"))
    warning = (
        f"{count} tasks each start a torchrun that expects {max_launchers} nodes, so ranks will be duplicated;"
        " start one task on each node (srun --ntasks-per-node=1), or leave torchrun out"
    )
    return Launch(
        name,
        _label(*scope, port, options.get("rdzv_id")),
        (host, *hosts) if max_launchers > 1 else (),
        min_launchers,
        max_launchers,
        index,
        tuple(range(index * nproc, (index + 1) * nproc)) if index is not None and nproc and nproc <= 64 else (),
        is_torchrun=True,
        is_embedded=torchrun_arguments(command) is None,
        port=parse_count(port),
        is_local=max_launchers == 1,
        warning=warning if 1 < max_launchers < (count or 1) else "",
    )


def _job_name(command: Sequence[str], env: Mapping[str, str], options: Mapping[str, str]) -> str:
    """Return the name that the job's ranks will give it, as far as the command shows that."""
    of_ranks = {**env, "TORCHELASTIC_RUN_ID": options.get("rdzv_id", "")}
    given = env.get("MESHDOG_JOB") or job_names.from_launcher(of_ranks)
    script = job_names.of_script(options.get("script", ""))
    script = script if job_names.is_telling(script) else script_in(command)
    return given or script or os.path.basename(command[0] if command else "")


def is_multi_node_torchrun(arguments: Sequence[str]) -> bool:
    """Return whether a process is a multi-node torchrun. A wrapper such as `docker run ... torchrun` is not."""
    return is_torchrun(arguments) and read_launch(arguments, os.environ).max_launchers > 1


def _label(*parts: object) -> str:
    return hashlib.sha256(repr((os.geteuid(), parts)).encode()).hexdigest()[:16]


def _split_endpoint(endpoint: str) -> tuple[str, str]:
    """Return the host and port of HOST, HOST:PORT or [IPV6]:PORT."""
    host, _, port = endpoint.rpartition(":") if endpoint.rfind(":") > endpoint.rfind("]") else (endpoint, "", "")
    return host.strip("[]"), port


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises ValueError where the standard one exits."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _torchrun_options(command: Sequence[str], env: Mapping[str, str]) -> dict[str, str] | None:
    """Return torchrun's options from its arguments and PET_ variables, or None if the command does not use torchrun.

    PET_NNODES without torchrun on the command line means that some program in the command runs torchrun's agent.
    """
    options = {name[4:].lower(): value for name, value in env.items() if name.startswith("PET_")}
    if (arguments := torchrun_arguments(command)) is None:
        return options if "nnodes" in options else None
    parser = _Parser(add_help=False)
    for name in _OPTIONS_WITH_VALUES.split():
        parser.add_argument(f"--{name}", *{"redirects": ["-r"], "tee": ["-t"]}.get(name, []))
    parser.add_argument("script", nargs=argparse.REMAINDER)
    words = [_with_hyphens(word) for word in arguments]
    try:
        parsed = vars(parser.parse_known_args(words)[0])
    except ValueError:  # torchrun will report the bad option itself.
        return None
    parsed["script"] = next(iter(parsed["script"]), None)
    return options | {name: value for name, value in parsed.items() if isinstance(value, str)}


def _with_hyphens(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
