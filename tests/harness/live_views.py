"""Helpers for the live views: a real browser, a real terminal, and a made-up job behind the daemon's HTTP server."""

import asyncio
import contextlib
import fcntl
import os
import select
import shutil
import struct
import subprocess
import termios
import threading
from types import SimpleNamespace
from unittest import mock

import msgspec
import pyte
import pytest

from harness.daemons import MESHDOG
from harness.processes import clean_env, wait_for
from watchdog.core.hardware import Fault, FaultSeverity, Gpu, GpuReading, GpuUse, Hardware, IbPort
from watchdog.core.mesh.wire import Member
from watchdog.core.samples import Collective, Counters, Group, RankReport, Snapshot
from watchdog.core.verdicts import AttemptId
from watchdog.core.view import Absence, NodeReport, View
from watchdog.daemon.api.commands import ANYBODY, Commands
from watchdog.daemon.api.http_routes import HttpRoutes
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.job import roll_call

_QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
_COUNTERS = (
    "throttle_reasons pcie_replays ecc_corrected ecc_uncorrected nvlinks_active nvlink_errors remapped_corrected"
    " remapped_uncorrected remap_pending remap_failed fabric_state fabric_unhealthy recovery_action mig_enabled"
)


@contextlib.contextmanager
def chromium():
    browser, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not browser or not driver:
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in ["headless", "no-proxy-server", *_QUIET.split(), *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield Browser(session)


class Browser:
    """A Chromium session that shows the status page."""

    def __init__(self, session):
        self.session, self.run = session, session.execute_script

    def open(self, address, path="/"):
        self.emulate()
        self.session.get(f"http://{address}{path}")

    def emulate(self, width=1200, height=900, scheme="light"):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.session.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.session.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.run(f"{script}.map(e => e.innerText.replace(/\\s+/g, ' ').trim())", selector)

    def shows(self, selector, words):
        """Wait for a visible element that matches `selector` and contains `words`, and return its text."""

        def found():
            return next((text for text in self.texts(selector) if words in text), None)

        return wait_for(found, lambda: f"{words!r} in {selector}: {self.texts('body')}", interval=0.1)

    def mouse(self, x, y, click=False):
        for name in ["mouseMoved", "mousePressed", "mouseReleased"] if click else ["mouseMoved"]:
            event = {"type": name, "x": x, "y": y, "button": "left" if click else "none", "clickCount": 1}
            self.session.execute_cdp_cmd("Input.dispatchMouseEvent", event)

    def find(self, selector):
        return self.session.find_element("css selector", selector)

    def is_in_view(self, selector):
        script = "const box = document.querySelector(arguments[0])?.getBoundingClientRect();"
        return self.run(f"{script} return Boolean(box) && box.top >= 0 && box.bottom <= innerHeight", selector)

    def requests(self):
        return self.run("return performance.getEntriesByType('resource').map(e => e.toJSON())")

    def console_messages(self):
        return [entry["message"] for entry in self.session.get_log("browser")]


class Terminal:
    """`meshdog status --watch` on a pseudo-terminal, with an emulated screen."""

    def __init__(self, *arguments, columns=100, lines=30, **env):
        self._master, slave = os.openpty()
        self.screen, self.output, self.process = pyte.Screen(columns, lines), b"", None
        self._stream = pyte.ByteStream(self.screen)
        self.resize(columns, lines)
        self.process = subprocess.Popen(
            [*MESHDOG, "status", "--watch", "--interval", "500ms", *arguments],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=clean_env(**{"TERM": "xterm-256color", "NO_COLOR": "", "PYTHONIOENCODING": "utf-8"} | env),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        self.screen.reset()
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys)

    def text(self):
        with contextlib.suppress(OSError):
            while select.select([self._master], [], [], 0.02)[0]:
                self.output += (data := os.read(self._master, 65536))
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def shows(self, *phrases):
        """Wait until the screen has all the phrases, and return its text."""

        def found():
            return all(phrase in text for phrase in phrases) and text if (text := self.text()) else None

        return wait_for(found, lambda: f"{phrases} in\n{self.text()}")

    def status(self):
        """Wait for the command to exit, and return its exit status."""
        wait_for(lambda: (self.text(), self.process.poll())[1] is not None, "the watch to end")
        self.text()
        os.close(self._master)
        return self.process.returncode


def node_of(rank):
    return f"gpu-{rank // 8:04}"


def large_view(size=16384, hung=9137, silent=(), unwatched=(), hot=None):
    """Return a job on nodes of eight ranks and GPUs. Unless `hung` is None, the others have waited 47 s for it."""
    values = dict.fromkeys(_COUNTERS.split(), 0) | {"memory_used_bytes": 71 * 2**30, "memory_total_bytes": 80 * 2**30}
    busy, idle = (
        {name: GpuReading("value", value) for name, value in (values | load).items()}
        for load in (
            {"utilization_ratio": 1, "temperature_celsius": 58, "power_watts": 142},
            {"utilization_ratio": 0, "temperature_celsius": 36, "power_watts": 71},
        )
    )
    quiet_s = 0.1 if hung is None else 47
    ages = dict.fromkeys(("quiet_s", "beat_age_s", "synced_age_s"), quiet_s)
    ranks, gpus = {}, {}
    for rank in sorted(set(range(size)) - {*silent, *unwatched}):
        waits = hung not in (None, rank)
        groups = (Group("0", (), (Collective(900 + waits, "all_reduce", pending=waits),)),)
        ranks[rank] = RankReport(
            rank,
            node_of(rank),
            pid=4100 + rank % 8,
            step=18250,
            beats=18250,
            step_s=1.5,
            snapshot=Snapshot((("secret_train.py", 88, "main"),), waits, groups),
            counters=Counters(900 + waits, 900, waits, quiet_s, 0.1),
            gpu=GpuUse((f"GPU-{rank:036}",)),
            **ages,
        )
        gpu = Gpu(rank % 8, f"GPU-{rank:036}", "Stand-in H100", readings=idle if rank == hung else busy)
        gpus.setdefault(node_of(rank), []).append(gpu)
    links = tuple(IbPort(f"mlx5_{index}:1", "active", rate_gbps=400) for index in range(8))
    faults = {}
    if hot is not None:
        text = f"GPU {hot % 8} is slowed by heat"
        faults[node_of(hot)] = (Fault("gpu", FaultSeverity.WARNING, text, gpu=f"GPU-{hot:036}"),)
    hardware = {node: Hardware(faults.get(node, ()), tuple(node_gpus), links) for node, node_gpus in gpus.items()}
    absences = (Absence(node_of(silent[0]), tuple(silent)),) if silent else ()
    return View(size, ranks, absences=absences, hardware=hardware)


class MadeUpJob:
    """A stand-in for a JobController, with only the attributes that the views read."""

    def __init__(self, view, name, job_id="0123456789"):
        self.view, self.answers = view, {}  # What its roll calls give.
        self.address, self.judge_loop = name, SimpleNamespace(is_calling=False)
        current = mock.Mock(id=AttemptId(1, job_id), verdict=None)
        key = SimpleNamespace(world_size=view.world_size, uid=1207)
        self.name, self.key, self.current, self.scheduler_job = name, key, current, "881204"
        self.state = SimpleNamespace(observe=False, paused_until=0, last_save=None, can_save=False)
        self.state.members, self.slowdowns = SimpleNamespace(by_id={}, not_alive_since={}), {}
        self.saves, self.bad_save_kind = SimpleNamespace(warnings=[]), ""
        self.checks = SimpleNamespace(warnings=SimpleNamespace(incidents={}, ids=()))
        self.host, self.ranks_of = SimpleNamespace(node=node_of(0)), lambda attempt: []
        self.warnings, self.endings = SimpleNamespace(active=[], ids=()), {}

    def change(self, view):
        """Give a new view, with a change that makes the overview's cache read it at once."""
        self.view, self.warnings.ids = view, (*self.warnings.ids, "changed")

    def answer_from(self, node):
        """Make the node a member that answers roll calls. Return the view that results if it does not."""
        ranks = tuple(rank for rank in self.view.ranks.values() if rank.node == node)
        self.state.members.by_id[node] = Member(node, 0, node, ((ranks[0].rank, ranks[-1].rank),))
        self.answers[node] = NodeReport(node, self.view.limits, ranks)
        return View(self.view.world_size, {n: rank for n, rank in self.view.ranks.items() if rank.node != node})


@contextlib.contextmanager
def serving(view, folder, name="pretrain-70b"):
    """Serve the view over HTTP with the real Commands and HttpRoutes. Only the job and its roll call are made up."""
    served = SimpleNamespace(job=MadeUpJob(view, name), roll_calls=0, store=Store(str(folder)))
    served.problems, served.jobs = SetupProblems(), {name: served.job}

    async def call_roll(job, purpose):
        served.roll_calls += 1
        return roll_call.RollCallResult(job.view, False, set(), job.answers)

    here = SimpleNamespace(report=lambda now: view.hardware.get(node_of(0), Hardware()))
    registry = SimpleNamespace(jobs=served.jobs)
    served.commands = Commands(
        SimpleNamespace(node=node_of(0), hardware=here), registry, served.store, served.problems, None
    )
    web, loop = HttpRoutes(served.commands, None, lambda: True), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    served.wait = lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    async def store(*incidents):
        for incident in incidents:
            served.store.put(incident)
        await served.store.flush(30)

    served.status = lambda: msgspec.json.decode(msgspec.json.encode(served.wait(served.commands.status(ANYBODY))))
    served.add = lambda *incidents: served.wait(store(*incidents))
    with mock.patch.object(roll_call, "call_roll", call_roll):
        served.http = f"127.0.0.1:{served.wait(web.start(('127.0.0.1', 0)))[1]}"
        try:
            yield served
        finally:
            served.wait(web.close())
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
