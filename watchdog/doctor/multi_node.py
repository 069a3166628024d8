"""One doctor on each node. They meet as sidecars do, and the one that keeps the muster examines the network."""

import asyncio
import dataclasses
import os
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from watchdog.common import gpu_devices
from watchdog.core.mesh.wire import DescribeNode, Echo, Request, TryTargets
from watchdog.core.startup.launch import Launch
from watchdog.core.startup.launcher_table import CheckInReply, Launcher
from watchdog.core.startup.nccl_network import Check, NodeFacts
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.config.keys import keys_of
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.main import allow_many_files
from watchdog.daemon.net import connectivity
from watchdog.daemon.net.mesh_transport import MeshTransport
from watchdog.doctor import checks
from watchdog.sidecar.launch_spec import read_launch
from watchdog.sidecar.launcher_checkin import CheckInClient
from watchdog.sidecar.settings import sidecar_settings

_EXAMINING_S = 60
_TELLING_S = 5
_MAX_CHECKS = 2000


def examine(flags: Mapping[str, Any], nodes: int | None, wait_s: float) -> dict[str, Any]:
    allow_many_files()
    launch = read_launch((), os.environ)
    count = nodes or launch.most
    place = launch.place if count == launch.most else None
    launch = dataclasses.replace(launch, label=f"doctor {launch.label}", least=count, most=count, place=place)
    found = asyncio.run(_examine(flags, launch, wait_s))
    return {"ok": all(each.level != "problem" for each in found), "nodes": count, "checks": msgspec.to_builtins(found)}


async def _examine(flags: Mapping[str, Any], launch: Launch, wait_s: float) -> list[Check]:
    found: list[Check] = []
    try:
        settings = sidecar_settings(flags, False, lambda text: found.append(Check("settings", "problem", text)))
        found += await checks.examine(settings, flags["socket"])
        found = [replace(check, node=settings.node) for check in found]
        keyed = settings.keyed and launch.most > 1
        mesh = MeshTransport(
            settings.bind if keyed else None, keys_of(settings), keyed, SetupProblems(), settings.ports
        )
    except (ConfigError, OSError) as error:
        return [*found, Check("settings", "problem", str(error))]
    return await _Visit(settings, launch, mesh, tuple(found)).run(wait_s)


class _Visit:
    def __init__(self, settings: Settings, launch: Launch, mesh: MeshTransport, own: tuple[Check, ...]) -> None:
        self._launch, self._mesh = launch, mesh
        self._me = Launcher(secrets.token_hex(5), settings.node, mesh.address[1], launch.place, checks=own)
        self._muster = CheckInClient(launch, settings.peers, mesh, lambda: self._me)
        self._muster.amend = self._with_result
        self._result: tuple[Check, ...] | None = None
        self._told: set[str] = set()

    async def _facts(self) -> NodeFacts:
        variables = {name: os.environ[name] for name in gpu_devices.variable_names(os.environ)}
        versions = checks.versions()
        conf = await connectivity.read_conf(os.getpid(), os.getuid(), variables, versions)
        return await connectivity.describe(self._mesh, self._me.id, self._me.node, variables, versions, conf)

    async def _answer(self, request: Request) -> object:
        if isinstance(request, TryTargets):
            return await connectivity.unreachable(self._mesh, self._me.id, request.targets)
        if isinstance(request, Echo):
            return request.to == self._me.id
        return await (self._facts() if isinstance(request, DescribeNode) else self._muster.serve(request))

    def _with_result(self, launcher: Launcher, answer: CheckInReply) -> CheckInReply:
        self._told |= {launcher.id} if self._result is not None else set()
        return replace(answer, checks=self._result)

    async def run(self, wait_s: float) -> list[Check]:
        if self._launch.most == 1:
            return [*self._me.checks, *await connectivity.inspect(self._mesh, await self._facts(), {})]
        await self._mesh.start(self._answer)
        muster, deadline = self._muster, clock() + wait_s
        keeping = spawn(self._keep(wait_s))
        try:
            while (answer := await muster.report()) is None or answer.checks is None:
                if clock() > deadline + _EXAMINING_S * (answer is not None):
                    return [*self._me.checks, self._absence()]
                await asyncio.sleep(muster.interval_s)
            await until(lambda: self._result is None or self._told >= muster.addresses.keys(), _TELLING_S)
            return list(answer.checks)
        finally:
            keeping.cancel()
            self._mesh.close()

    def _absence(self) -> Check:
        fix = "Run it on every node with the same key, give --peer the first node, and open TCP ports 21000-21511."
        return Check("nodes", "problem", self._muster.absence(self._launch.least), fix)

    async def _keep(self, wait_s: float) -> None:
        came = self._muster.list.launchers
        complete = await until(lambda: len(came) >= self._launch.least, wait_s)
        if not came:
            return
        launchers = list(came.values())
        others = {each.id: self._muster.addresses[each.id] for each in launchers if each.id != self._me.id}
        network = await connectivity.inspect(self._mesh, await self._facts(), others)
        met = Check("nodes", "ok", f"all {len(came)} met, with one key") if complete else self._absence()
        found = [met, *network, *(check for each in launchers for check in each.checks)]
        self._result = tuple(sorted(found, key=lambda check: check.level == "ok")[:_MAX_CHECKS])
