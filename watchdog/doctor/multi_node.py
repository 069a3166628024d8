"""Running the doctor on several nodes. They use the launcher check-in, and its coordinator checks the network."""

import asyncio
import os
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from watchdog.common import gpu_devices
from watchdog.core.mesh.wire import DescribeNode, Echo, Request, TryTargets
from watchdog.core.startup.launch import Launch
from watchdog.core.startup.launcher_table import Launcher
from watchdog.core.startup.nccl_network import Check, NodeFacts
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.config.keys import load_keys
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.main import allow_many_files
from watchdog.daemon.net import connectivity
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.doctor import checks
from watchdog.sidecar.launch_spec import read_launch
from watchdog.sidecar.launcher_checkin import CheckInClient
from watchdog.sidecar.settings import sidecar_settings

_NETWORK_CHECK_S = 60  # Added to --wait once a coordinator has answered, because it must still check the network.
_SEND_RESULT_S = 5  # How long the coordinator stays, so that every node can check in once more and get the result.
_MAX_CHECKS = 2000  # In the result. Checks that are ok are dropped first.


def examine(flags: Mapping[str, Any], nodes: int | None, wait_s: float) -> dict[str, Any]:
    """Check this node and any others of the launch, and return the report that `meshdog doctor --json` prints."""
    allow_many_files()
    launch = read_launch((), os.environ)
    count = nodes or launch.max_launchers
    index = launch.index if count == launch.max_launchers else None
    launch = replace(launch, label=f"doctor {launch.label}", min_launchers=count, max_launchers=count, index=index)
    found = asyncio.run(_examine(flags, launch, wait_s))
    is_ok = all(check.level != "problem" for check in found)
    return {"ok": is_ok, "nodes": count, "checks": msgspec.to_builtins(found)}


async def _examine(flags: Mapping[str, Any], launch: Launch, wait_s: float) -> list[Check]:
    found: list[Check] = []
    try:
        settings = sidecar_settings(flags, False, lambda text: found.append(Check("settings", "problem", text)))
        found += await checks.examine(settings, flags["socket"])
        found = [replace(check, node=settings.node) for check in found]
        keyed = settings.keyed and launch.max_launchers > 1
        bind = settings.bind if keyed else None
        mesh = MeshTransport(bind, load_keys(settings), keyed, SetupProblems(), settings.ports)
    except (ConfigError, OSError) as error:
        return [*found, Check("settings", "problem", str(error))]
    return await _NodeDoctor(settings, launch, mesh, tuple(found)).run(wait_s)


class _NodeDoctor:
    """One node's part of the check. It sends its own results to the coordinator, and gets all nodes' results back."""

    def __init__(self, settings: Settings, launch: Launch, mesh: MeshTransport, own: tuple[Check, ...]) -> None:
        self._launch, self._mesh = launch, mesh
        self._me = Launcher(secrets.token_hex(5), settings.node, mesh.address[1], launch.index, checks=own)
        self._checkin = CheckInClient(launch, settings.peers, mesh, lambda: self._me)

    async def _facts(self) -> NodeFacts:
        variables = {name: os.environ[name] for name in gpu_devices.variable_names(os.environ)}
        versions = checks.versions()
        conf = await connectivity.read_conf(os.getpid(), os.getuid(), variables, versions)
        return await connectivity.describe_node(self._mesh, self._me.id, self._me.node, variables, versions, conf)

    async def _serve(self, request: Request) -> object:
        if isinstance(request, TryTargets):
            return await connectivity.unreachable_targets(self._mesh, self._me.id, request.targets)
        if isinstance(request, Echo):
            return request.to == self._me.id
        return await (self._facts() if isinstance(request, DescribeNode) else self._checkin.serve(request))

    async def run(self, wait_s: float) -> list[Check]:
        if self._launch.max_launchers == 1:
            return [*self._me.checks, *await connectivity.check_network(self._mesh, await self._facts(), {})]
        await self._mesh.start(self._serve)
        checkin, table, deadline = self._checkin, self._checkin.table, clock() + wait_s
        coordinating = spawn(self._coordinate(wait_s))
        try:
            while (reply := await checkin.report()) is None or reply.checks is None:
                if clock() > deadline + (0 if reply is None else _NETWORK_CHECK_S):
                    return [*self._me.checks, self._missing_nodes()]
                await asyncio.sleep(checkin.interval_s)
            await until(lambda: table.checks is None or table.ids_sent_checks >= set(checkin.addresses), _SEND_RESULT_S)
            return list(reply.checks)
        finally:
            coordinating.cancel()
            self._mesh.close()

    def _missing_nodes(self) -> Check:
        fix = "Run the doctor on every node with the same key and --peer FIRST_NODE, and open TCP ports 21000-21511."
        return Check("nodes", "problem", self._checkin.format_missing(), fix)

    async def _coordinate(self, wait_s: float) -> None:
        """Wait for the other nodes, check the network and store the result. Only the coordinator does so."""
        arrived = self._checkin.table.launchers
        complete = await until(lambda: len(arrived) >= self._launch.min_launchers, wait_s)
        if not arrived:
            return
        launchers = list(arrived.values())
        others = {other.id: self._checkin.addresses[other.id] for other in launchers if other.id != self._me.id}
        network = await connectivity.check_network(self._mesh, await self._facts(), others)
        all_present = Check("nodes", "ok", f"all {len(arrived)} nodes checked in with the same key")
        found = [all_present if complete else self._missing_nodes(), *network]
        found += [check for launcher in launchers for check in launcher.checks]
        self._checkin.table.checks = tuple(sorted(found, key=lambda check: check.level == "ok")[:_MAX_CHECKS])
