"""The status page in headless Chromium, and `status --watch` on a real terminal and into pipes."""

import http.server
import json
import os
import pwd
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

import psutil
import pytest
from harness.daemons import MESHDOG, Daemon, meshdog
from harness.hardware import take_gpus
from harness.jobs import SHORT, UNTIL_TOLD, Job
from harness.live_views import MadeUpJob, Terminal, chromium, large_view, serving
from harness.processes import clean_env, wait_for
from msgspec.structs import replace

from watchdog.core.slowdowns.slowdown import Slowdown, Slowdowns
from watchdog.core.states import Action, Outcome
from watchdog.core.verdicts import Finding, Kind
from watchdog.daemon.api.commands import ANYBODY
from watchdog.daemon.incidents.incident_files import incident_of

ROOT = Path(__file__).parents[2]
ONERROR = "<img src=x onerror=alert(1)>"
LONG_TIMEOUTS = SHORT | {"stall": 600, "uneven": 600, "deadlock": 600, "busy": 600}
RESTORED = b"\x1b[?1049l\x1b[?25h"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Returns the point on the screen where the two lines in the suspect's colour cross.
FIND_THE_CROSSHAIR = """
    const canvas = document.querySelector("canvas"), { width, height } = canvas;
    const pixels = canvas.getContext("2d").getImageData(0, 0, width, height).data;
    const red = (x, y) => pixels[4 * (y * width + x)] > 200 && pixels[4 * (y * width + x) + 1] < 130;
    const most = (count, along, test) => {
        const sums = Array.from({ length: count }, (_, a) => Array.from({ length: along }, (_, b) => test(a, b)));
        return sums.map((line) => line.filter(Boolean).length).findIndex((sum) => sum > along * 0.8);
    };
    const box = canvas.getBoundingClientRect();
    return [box.left + most(width, height, red), box.top + most(height, width, (y, x) => red(x, y))];
"""
# Timers run a hundred times as fast, and each answer takes three of the page's intervals.
FAST_TIMERS = """
    const [later, ask] = [setTimeout, fetch];
    Object.assign(window, { asked: 0, open_now: 0, most_open: 0, after: later.bind(window) });
    window.setTimeout = (call, ms) => later(call, ms / 100);
    window.fetch = async (...all) => {
        asked++, (most_open = Math.max(most_open, ++open_now));
        await new Promise((done) => later(done, 60));
        return ask(...all).finally(() => open_now--);
    };
    window.hide = (hidden) => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    };
    hide(false);
"""


@pytest.fixture
def browser(folder):
    """A new browser for each test, because `folder` ends every process that a test started, renderers included."""
    with chromium() as started:
        yield started


@pytest.fixture
def proxy():
    """Returns a function that starts a proxy. It forwards to `routes(path)`, or answers 404 if that is None."""
    servers = []

    def start(address, routes):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                if (path := routes(self.path)) is None:
                    return self.send_error(404)
                with DIRECT.open(f"http://{address}{path}") as answer:
                    self.send_response(200)
                    for name, value in answer.headers.items():
                        self.send_header(name, value)
                    self.end_headers()
                    return self.wfile.write(answer.read())

            def log_message(self, *_):
                pass

        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return f"127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_page_and_watch_follow_a_real_hang_of_a_job_named_script(browser, folder, machines, forks, proxy):
    nodes = [machine.daemon for machine in machines]
    browser.open(nodes[0].http)
    empty = browser.shows(".empty", "No jobs on node0")
    assert all(words in empty for words in ("watches distributed PyTorch jobs", "watchdog.beat(step)", "meshdog run"))
    browser.shows("#machine li", "GPU 2 0% 0/80 GiB · 55 °C")
    job = Job(folder, nodes, "train_until_told()", forks=forks, name="<script>", timeouts=LONG_TIMEOUTS)
    crash = "warm_up(2, None); raise ValueError('a secret')"
    Job(folder, nodes[:1], crash, size=1, name=ONERROR, timeouts=LONG_TIMEOUTS)
    terminal = Terminal("--socket", nodes[0].socket, lines=50)
    take_gpus(job, machines)
    section = f"[data-job='{nodes[0].status(job)['id']}']"
    assert "suspect" not in browser.shows(f"{section}.good", "running 4 ranks").lower()

    machines[1].gpu(0, utilization=100)
    job.touch("strike")
    browser.shows(".blame", "Suspect: rank 3 on node1, idle")
    assert browser.texts(f"{section} h2") == ["<script>"]
    assert browser.texts(f"{section} .tile") == [
        "rank 0 waiting · node0",
        "rank 1 waiting · node0",
        "rank 2 waiting · node1",
        "rank 3 suspect idle · node1",
    ]
    browser.shows(f"{section} .budget", "of 10m")
    browser.shows(f"{section} .nodes tr.is-marked", "node1 2-3 1 idle1 waiting 3/3 healthy")
    browser.shows(f"{section} .details tr", "#0 100%")
    assert nodes[1].status(job)["culprits"] == [{"rank": 3, "node": "node1"}]
    terminal.shows("<script>  waiting", "SUSPECT  rank 3 on node1", "3 X idle", "6/6 GPUs healthy", "budget: stall")

    nodes[0].status(job)
    nodes[1].process.send_signal(signal.SIGSTOP)
    late = nodes[0].status(job)
    nodes[1].process.send_signal(signal.SIGCONT)
    assert (late["culprits"], late["budget"]["name"]) == ([{"rank": 3, "node": "node1"}], "stall")
    assert (late["late"]["nodes"], late["late"]["ranks"]) == (["node1"], "2-3")

    # The owner's terminal may quote an exception. The page must not, and must not treat a job's name as markup.
    terminal.shows("killed crash", "a secret")
    assert "What to do: Its whole traceback" in browser.shows("#incidents li", ONERROR)
    assert "secret" not in browser.session.page_source + nodes[0].get("/api/v1/overview")
    assert browser.run("return [document.scripts.length, document.querySelectorAll('main img').length]") == [1, 0]
    assert browser.console_messages() == []
    assert all(request["name"].startswith(f"http://{nodes[0].http}/") for request in browser.requests())

    older = Terminal("--host", proxy(nodes[0].http, lambda path: None if "overview" in path else path), lines=50)
    older.shows("<script>  waiting", "node1  ranks 2-3  1 waiting, 1 idle  3/3 GPUs healthy", "killed crash")
    older.process.terminate()
    assert (older.status(), older.output.endswith(RESTORED)) == (143, True)

    assert nodes[0].run("pause", "<script>").returncode == 0
    job.signal(signal.SIGSTOP, [2])
    browser.shows(f"{section} .tiles", "rank 1 waiting · node0 rank 2 stopped · node1 rank 3 idle · node1")
    assert ("2", "stopped") in [(row["ranks"], row["state"]) for row in nodes[0].status(job)["ranks"]]
    assert nodes[1].metric("meshdog_rank_state", job_name="<script>", rank="2", state="held") == 1
    assert nodes[1].metric("meshdog_rank_state", job_name="<script>", state="running") == 0
    job.signal(signal.SIGCONT, [2])
    assert nodes[0].run("resume", "<script>").returncode == 0

    job.signal(signal.SIGKILL, [3])
    browser.shows(f"{section} .blame", "Culprit: rank 3 on node1, dead")
    terminal.shows("CULPRIT  rank 3 on node1")

    job.statuses()
    stored = nodes[0].state_dir / f"incidents/{job.verdict('crash', [3])['id']}.json"
    wait_for(stored.exists, "the incident to be saved")
    machines[0].xid(2, 79)
    wait_for(lambda: any("gpu_warning" in path.read_text() for path in stored.parent.glob("*.json")), "a warning")
    nodes[0].process.kill()
    browser.shows("#banner", "The daemon is not answering")
    terminal.shows("NO ANSWER: no daemon at", "<script>")
    nodes[0].restart()
    wait_for(lambda: not browser.texts("#banner") and browser.texts(".empty"), "the page to recover", interval=0.1)
    terminal.shows("No jobs", "killed crash <script>")
    assert "NO ANSWER" not in terminal.text()
    browser.shows("#incidents li", "closed when the daemon stopped gpu warning")
    browser.find(f"#incidents a[href='#incident={stored.stem}']").click()
    browser.shows("#incident", f"Blamed rank 3 on node1 Owner {pwd.getpwuid(os.geteuid()).pw_name}")
    browser.shows("#incident .evidence tr", "rank 3 was killed by SIGKILL")
    assert "train.py:" not in browser.session.page_source + nodes[0].get(f"/api/v1/incident?id={stored.stem}")
    terminal.type(b"\x03")
    assert (terminal.status(), terminal.output.endswith(RESTORED)) == (0, True)


def test_one_suspect_among_16384_is_found_on_a_page_behind_a_prefix_and_on_a_terminal(browser, folder, proxy):
    with serving(large_view(), folder) as served:
        prefixed = proxy(served.http, lambda path: path[len("/dog") :] if path.startswith("/dog/") else None)
        browser.open(prefixed, "/dog/")
        browser.shows(".blame", "Suspect: rank 9137 on gpu-1142")
        assert browser.texts(".legend li") == ["suspect rank 9137", "idle rank 9137", "waiting 16,383 ranks"]
        x, y = browser.run(FIND_THE_CROSSHAIR)
        browser.mouse(x, y)
        browser.shows("#tip", "rank 9137 · gpu-1142 · idle · suspect")
        browser.mouse(x + 8 * 4, y, click=True)
        browser.shows(".details h3", "gpu-1143")
        browser.session.find_element("css selector", ".more input").send_keys("16383\n")
        browser.shows(".details h3", "gpu-2047")
        assert browser.console_messages() == []

        def background():
            return browser.run("return getComputedStyle(document.body).backgroundColor")

        light = background()
        browser.emulate(360, 900, "dark")
        assert background() != light
        wait_for(lambda: browser.run("return document.querySelector('canvas').width") < 360, "a narrow grid")
        assert browser.run("return document.documentElement.scrollWidth") <= 360
        browser.mouse(0, 0)
        wait_for(lambda: not browser.texts("#tip"), "the tip to go")
        browser.mouse(*browser.run(FIND_THE_CROSSHAIR))
        browser.shows("#tip", "rank 9137 ")

        terminal = Terminal("--host", served.http, columns=80, lines=24)
        terminal.shows("SUSPECT  rank 9137 on gpu-1142", "the worst of 32 ranks", "□X□", "2,048 nodes", "GPU 0")
        terminal.resize(40, 10)
        assert terminal.shows("the worst of 512 ranks", "X□").startswith("meshdog on gpu-0000")
        terminal.process.send_signal(signal.SIGTSTP)
        wait_for(lambda: psutil.Process(terminal.process.pid).status() == psutil.STATUS_STOPPED, "it to stop")
        terminal.text()
        assert terminal.output.endswith(RESTORED)


def test_on_a_phone_a_hung_job_moves_up_keeps_the_focus_and_counts_down_while_a_node_is_late(browser, folder):
    with serving(large_view(4, None), folder, "calm") as served:
        served.jobs["troubled"] = job = MadeUpJob(large_view(16, None), "troubled", "abcdefabcd")
        slowdown = Slowdown("input", (3,), 0.12, "Load batches ahead.", "steps wait on rank 3", "secret.py:4")
        served.job.slowdowns[served.job.current] = Slowdowns((slowdown,))
        browser.open(served.http)
        browser.emulate(360, 500)
        browser.shows(".slowdowns li", "12% input: steps wait on rank 3 What to do: Load batches ahead.")
        assert browser.texts(".job h2") == ["calm", "troubled"]
        browser.run("window.tile = document.querySelector('.tile'); tile.focus()")

        job.change(large_view(16, 11))
        without_the_node = job.answer_from("gpu-0001")
        browser.run("document.dispatchEvent(new Event('visibilitychange'))")
        browser.shows(".blame", "Suspect: rank 11")
        assert browser.texts(".job h2") == ["troubled", "calm"]
        assert browser.run("return document.activeElement === tile && tile.closest('.job').dataset.job") == "0123456789"

        browser.run("scrollTo(0, 0); document.querySelector('.tile').click()")
        browser.shows(".details tr.is-chosen", "0 waiting")
        assert browser.is_in_view(".details tr.is-chosen")

        served.wait(served.commands.status(ANYBODY))
        job.answers = {}
        job.change(without_the_node)
        browser.shows(".job .notice", "late The answer from gpu-0001 is late, so its last one is shown")
        assert browser.texts(".blame") == ["Suspect: rank 11 on gpu-0001, idle"]
        browser.run("window.fetch = () => new Promise(() => {})")
        seen = set()
        wait_for(lambda: seen.update(browser.texts(".budget")) or len(seen) > 2, "two ticks", interval=0.1)
        assert all(text.startswith("stall budget:") for text in seen)
        assert "secret" not in browser.session.page_source


def test_every_incident_can_be_reached_and_has_an_address(browser, folder, proxy):
    verdict = incident_of("0" * 10, Finding(Kind.HANG, "rank 0 hung", detail="a secret"), Action.KILLED, "gpu-0", 0)
    verdict = replace(verdict, job=ONERROR, scheduler_job="4711", time=1_700_000_000)
    stalls = [replace(verdict, id=f"{n:010x}", job="j", kind="stall", action="warned", time=2e9 + n) for n in range(42)]
    with serving(large_view(4, None), folder) as served:
        served.add(verdict, *(stall.close(2e9, Outcome.KILLED, verdict.id) for stall in stalls[1:]))
        browser.session.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Tokyo"})
        prefixed = proxy(served.http, lambda path: path[len("/dog") :] if path.startswith("/dog/") else None)
        browser.open(prefixed, "/dog/")
        browser.shows("#incidents li", "ended in a kill stall j")
        assert browser.texts("#incidents .good") == []
        for page in (2, 3):
            browser.session.find_element("link text", "Older").click()
            browser.shows("nav", f"page {page} of 3")
        assert "2023-11-15 07:13:20 GMT+9" in (oldest := browser.shows("#incidents li", ONERROR))
        assert "root · scheduler job 4711" in oldest

        browser.find("#incidents li:last-child a.id").click()
        address = browser.shows("#incident dd code", "#incident=")
        assert address == browser.session.current_url == f"http://{prefixed}/dog/#incident={verdict.id}"
        browser.session.find_element("partial link text", "All jobs").click()
        browser.shows("nav", "page 3 of 3")
        browser.find("#find").send_keys("<IMG 4711")
        found = [f"meshdog explain {verdict.id}"]
        wait_for(lambda: browser.texts("#incidents code") == found, "the search", interval=0.1)
        assert browser.run("return document.activeElement.value") == "<IMG 4711"

        browser.session.get("about:blank")
        browser.session.get(address)
        browser.shows("#incident", f"killed hang {ONERROR} rank 0 hung")
        assert "secret" not in browser.session.page_source
        assert (browser.texts("main img"), browser.console_messages()) == ([], [])
        browser.open(served.http, f"/#incident={ONERROR}")
        browser.shows("#incident", f"no incident '{ONERROR}'")


def test_the_page_asks_one_thing_at_a_time_rests_while_hidden_and_refuses_markup(browser, folder):
    with serving(large_view(4, None), folder) as served:

        async def add_problem():
            served.problems.report("key", "the key file is <b>gone</b>")

        served.wait(add_problem())
        browser.open(served.http)
        browser.shows("#setup-problems", "setup problem the key file is <b>gone</b>")
        browser.run(FAST_TIMERS)
        wait_for(lambda: browser.run("return asked") > 4, "several requests", interval=0.05)
        assert browser.run("return most_open") == 1
        browser.run("hide(true)")
        wait_for(lambda: browser.run("return open_now") == 0, "the last answer")
        asked_in_ten_turns = "const [before, done] = [asked, arguments[0]]; after(() => done(asked - before), 200)"
        browser.session.execute_async_script(asked_in_ten_turns)  # A node's details may follow that answer.
        assert browser.session.execute_async_script(asked_in_ten_turns) == 0
        assert browser.run("const before = asked; hide(false); return Promise.resolve().then(() => asked > before)")

        assert "TrustedHTML" in browser.run("try { document.body.innerHTML = '<b>' } catch (e) { return e.message }")
        for query, code in [("", 400), ("?job=nope&name=gpu-0000", 404), ("?job=0123456789&name=nope", 404)]:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                DIRECT.open(f"http://{served.http}/api/v1/node{query}")
            assert (refusal.value.code, b"api/v1/overview lists" in refusal.value.read()) == (code, True)


def test_into_a_pipe_the_watch_prints_plain_views_or_json_lines_and_ends_quietly_when_it_closes(folder):
    node = Daemon(folder, "node0").ready()
    job = Job(folder, [node], UNTIL_TOLD, size=2, name="[bold]piped", timeouts=LONG_TIMEOUTS)
    job.watched()

    def watch(*flags):
        command = [*MESHDOG, "status", "--watch", "--interval", "100ms", "--socket", node.socket, *flags]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=clean_env())

    views, objects = watch(), watch("--json")
    text = ""
    while text.count("[bold]piped  running") < 2:
        text += views.stdout.readline() or pytest.fail(views.stderr.read())
    assert text.count("meshdog on node0, 1 job") == 2
    assert "\x1b" not in text
    for _ in range(2):
        assert [entry["job"] for entry in json.loads(objects.stdout.readline())["jobs"]] == [job.name]
    views.stdout.close()
    assert (views.wait(30), views.stderr.read()) == (0, "")

    node.process.kill()
    assert objects.stderr.readline().endswith("; trying again\n")
    objects.stdout.close()  # The command must notice this even though it has nothing to write.
    assert (objects.wait(30), objects.stderr.read()) == (0, "")


@pytest.mark.parametrize("interval", ["soon", "0", "off"])
def test_a_bad_interval_is_refused_with_the_fix(interval):
    done = meshdog("status", "--watch", "--interval", interval, timeout=20)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"meshdog: --interval: '{interval}' is ")


def test_the_wheel_holds_the_page_and_the_reports_template(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    files = {str(path.relative_to(ROOT)) for path in (ROOT / "watchdog/daemon/api/page").iterdir()}
    files |= {"watchdog/cli/html_report/page.html", "watchdog/cli/html_report/style.css"}
    assert (
        {"watchdog/daemon/api/page/index.html"} < files <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    )
