"""Real Prometheus scrapes two daemons with stand-in GPUs through a hang. All tests share that one run."""

import http.server
import math
import os
import pwd
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness.hardware import GIB, Machine, take_gpus
from harness.jobs import SHORT, UNTIL_TOLD, Job
from harness.processes import ending_what_is_started, free_port, wait_for
from harness.prometheus import ROOT, Prometheus, Viewer, dashboards, need, promtool, rules
from harness.saves import PATIENT, ask_to_save
from prometheus_client.parser import text_string_to_metric_families

from watchdog.core.slowdowns.slowdown import Cause

NAME = r"""<script>"a" 'b' \n\ {c="d"} (e|.*)+ $job</script>"""
STALL_S = 4
HANG = """
    for step in steps():
        save_if_asked(step)
        if LAST and os.path.exists("strike"):
            mark("fault")
            sleep_for_ever()
"""


class Sink(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def scenario(nvml_library, forks):
    need("prometheus")
    folder = Path(tempfile.mkdtemp(prefix="md-"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Sink) as sink, ending_what_is_started():
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        config = folder / "meshdog.toml"
        config.write_text(f'[[webhooks]]\nurl = "http://127.0.0.1:{sink.server_port}/"\nformat = "json"\n')
        config.chmod(0o600)
        port, machines = free_port(), [Machine(folder, f"node{n}", nvml_library, gpus=4) for n in range(2)]
        machines[0].gpu(3, utilization=90, rows="1 0 1 0")
        for number, machine in enumerate(machines):
            machine.env["MESHDOG_COLLECT_INTERVAL"] = "300ms"
            machine.start(host=f"127.0.0.{number + 2}", port=port, flags=["--config", config])
        yield run_scenario(folder, machines, forks)
        sink.shutdown()
    for machine in machines:
        assert "Traceback" not in machine.daemon.log
    shutil.rmtree(folder)


def run_scenario(folder, machines, forks):
    nodes = [machine.daemon for machine in machines]
    prometheus = Prometheus(folder, [node.http for node in nodes])
    machines[0].ready()
    fresh = machines[1].ready().daemon.get("/metrics")
    start = math.floor(time.time())

    def rendezvous(first_elsewhere):
        return lambda rank: {"MASTER_ADDR": "127.0.0.2" if rank >= first_elsewhere else "localhost"}

    timeouts = SHORT | {"stall": STALL_S, "deadlock": PATIENT["deadlock"]}
    options = {"name": NAME, "timeouts": timeouts, "env": {"SLURM_JOB_ID": 77}}
    hung = take_gpus(Job(folder, nodes, HANG, forks=forks, rank_env=rendezvous(2), **options), machines)
    body = UNTIL_TOLD.replace("None", "None, pace=0.02")
    nameless = Job(folder, nodes, body, size=2, timeouts={}, env={"MESHDOG_JOB": ""}, rank_env=rendezvous(1))
    for rank, machine in enumerate(machines):
        machine.gpu(2, processes=f"{nameless.pid(rank)} {GIB}")
    prometheus.wait("count(meshdog_rank_step_duration_seconds) == 6 and count(meshdog_job_peers == 1) == 4")
    prometheus.wait(
        "count(meshdog_job_slowdown_ratio{cause='input'} and on (job_key) meshdog_job_world_size == 4) == 2"
    )
    machines[1].port("mlx5_0", **{"counters/symbol_error": 45})

    saved = ask_to_save(nodes[0], hung)
    assert saved["saved"], saved
    prometheus.wait("count(meshdog_job_last_save_step) == 2")

    hung.touch("strike")
    hung.statuses()
    verdict = hung.verdict("hang", [3])
    prometheus.wait(
        'count(meshdog_incident_culprit_info) == 2 and count(meshdog_incidents_total{kind="hang"} > 0) == 2'
    )
    prometheus.wait('sum(meshdog_alerts_total{outcome="delivered"}) > 0')
    end = wait_for(lambda: a_second_with_every_daemon_scraped(prometheus), "both daemons to be scraped")
    key = prometheus.query('meshdog_job_info{scheduler_job="77"}', time=end)[0]["metric"]["job_key"]
    views = {
        name: Viewer(prometheus, dashboard, start, end, job=key, node=nodes[1].http)
        for name, dashboard in dashboards().items()
    }
    scrape, query = nodes[1].get("/metrics"), views["fleet"].run
    nameless.touch("finish")
    return SimpleNamespace(**locals())


def a_second_with_every_daemon_scraped(prometheus):
    second = math.ceil(time.time())
    prometheus.wait(f"min(timestamp(up)) > {second}")
    return values(prometheus.query("up", time=second)) == [1, 1] and second


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def values(results):
    return [float(result["value"][1]) for result in results]


def test_promtool_accepts_a_scrape_in_which_the_name_stays_text(scenario):
    done = promtool("check", "metrics", input=scenario.scrape)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    infos = [result["metric"] for result in scenario.query(f'meshdog_job_info{{job_key="{scenario.key}"}}')]
    owner = pwd.getpwuid(os.getuid()).pw_name
    assert [(result["job_name"], result["owner"], result["mode"]) for result in infos] == [(NAME, owner, "enforce")] * 2


def test_the_page_lists_exactly_the_metrics_and_labels_of_a_scrape(scenario):
    page = (ROOT / "docs" / "metrics.md").read_text()
    rows = re.findall(r"^\| `(meshdog_\w+)` \|([^|]*)\|", page, re.MULTILINE)
    groups = {"job": "`job_name` `job_key`", "rank": "`job_name` `job_key` `rank`", "GPU": "`gpu` `uuid`"}
    listed = {
        name: set(re.findall(r"`(\w+)`", re.sub(r"\*(\w+)\*", lambda found: groups[found[1]], labels)))
        for name, labels in rows
    }
    assert listed == {
        sample.name: set(sample.labels) for sample in samples(scenario.scrape) if sample.name.startswith("meshdog_")
    }


def test_counters_are_there_from_the_start_so_that_increase_sees_the_first_incident(scenario):
    def counters(text):
        found = (
            sample
            for sample in samples(text)
            if sample.name in ("meshdog_incidents_total", "meshdog_mesh_dropped_total")
        )
        return {(sample.name, *sample.labels.values()): sample.value for sample in found}

    assert counters(scenario.fresh) == dict.fromkeys(counters(scenario.scrape), 0)
    assert len(scenario.query('increase(meshdog_incidents_total{kind="hang", action="killed"}[5m]) > 0')) == 2


@pytest.mark.parametrize("name", ["fleet", "job", "node"])
def test_every_query_of_a_dashboard_returns_data(scenario, name):
    view, empty = scenario.views[name], []
    panels = [panel for panel in view.dashboard["panels"] if panel["type"] != "row"]
    for panel in panels:
        labels = set()
        for target in panel["targets"]:
            results = view.run(target["expr"].removesuffix(" or vector(0)"), target.get("instant"))
            found = {label for result in results for label in result["metric"]}
            if not results or not found >= set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))):
                empty.append((panel["title"], target["expr"]))
            labels |= found
        for transformation in panel.get("transformations", ()):
            if transformation["id"] == "organize":
                assert {
                    name for name in transformation["options"]["renameByName"] if not name.startswith("Value")
                } <= labels
    assert len(panels) > 15
    assert empty == []
    assert view.marks("Warnings")


def test_the_rules_evaluate_and_use_only_metrics_that_exist(scenario):
    loaded = [rule for group in scenario.prometheus.api("rules")["groups"] for rule in group["rules"]]
    recorded = {rule["record"] for rule in rules("record")}
    expected = recorded | {rule["alert"] for rule in rules()}
    assert {rule["name"]: rule["health"] for rule in loaded} == dict.fromkeys(expected, "ok")
    used = {name for rule in rules() + rules("record") for name in re.findall(r"[\w:]*meshdog_\w+", rule["expr"])}
    assert used - recorded <= {sample.name for sample in samples(scenario.scrape)}
    for name in ("MeshdogBusyGpusUnwatched", "MeshdogGpuUnhealthy"):
        pending = scenario.prometheus.wait(f'ALERTS{{alertname="{name}"}}')
        assert [result["metric"]["instance"] for result in pending] == [scenario.nodes[0].http]


def test_a_job_is_one_although_its_first_node_spells_the_rendezvous_localhost(scenario):
    assert scenario.views["job"].choices("job")[f"{NAME} {scenario.key}"] == scenario.key
    assert scenario.views["node"].choices("node") == {f"{node.name} {node.http}": node.http for node in scenario.nodes}
    assert len({result["metric"]["job_name"] for result in scenario.query("meshdog_job_info")}) == 2
    assert values(scenario.query("count by (job_key) (meshdog_job_info)")) == [2, 2]
    assert len(scenario.views["fleet"].panel("Jobs")) == 2
    assert len(scenario.views["job"].panel("Ranks that stand out")) == 4


def test_an_incident_that_both_nodes_hold_is_shown_once(scenario):
    assert values(scenario.views["fleet"].panel("Verdicts")) == [1]
    (blamed,) = scenario.views["fleet"].panel("Nodes blamed")
    # The first column counts the node's own faults, and a sleep in the script is not one.
    assert (blamed["metric"]["instance"], values([blamed])) == (scenario.nodes[1].http, [0])
    for view in scenario.views.values():
        ((at, labels),) = view.marks("Verdicts")
        assert at == pytest.approx(scenario.verdict["time"], abs=STALL_S / 2)
        shown = [labels[name] for name in ("id", "job_name", "kind", "culprit")]
        assert shown == [scenario.verdict["id"], NAME, "hang", "rank 3 on node1"]
    stalls = {warning["id"] for node in scenario.nodes for warning in node.warnings(scenario.hung, "stall")}
    marked = [labels["id"] for _, labels in scenario.views["job"].marks("Warnings") if labels["kind"] == "stall"]
    assert sorted(marked) == sorted(stalls) != []


def test_the_job_that_saved_shows_the_saves_age_and_the_other_has_no_series(scenario):
    steps = scenario.query("meshdog_job_last_save_step")
    assert [result["metric"]["job_key"] for result in steps] == [scenario.key] * 2
    assert values(steps) == [scenario.saved["step"]] * 2
    (age,) = scenario.views["job"].panel("Time since last save")
    assert float(age["values"][-1][1]) > float(age["values"][0][1])
    assert scenario.views["job"].marks("Preemptions") == []


def test_states_single_out_the_culprit_while_the_job_hangs(scenario):
    def seen(metric, label):
        found = scenario.query(f'max_over_time({metric}{{job_key="{scenario.key}"}}[5m]) == 1')
        return {(result["metric"][label], result["metric"]["state"]) for result in found}

    assert seen("meshdog_rank_state", "rank") >= {("0", "waiting"), ("2", "waiting"), ("3", "idle"), ("3", "failed")}
    assert {state for _, state in seen("meshdog_job_state", "job_key")} >= {"running", "stalled", "ended"}
    assert values(scenario.query("sum without (state) (meshdog_rank_state)")) == [1] * 6


def test_the_hang_costs_its_four_gpus_their_time_and_the_healthy_job_nothing(scenario):
    lost = {
        result["metric"]["job_key"]: values([result])[0]
        for result in scenario.query("sum by (job_key) (meshdog_job_stall_gpu_seconds_total)")
    }
    hung_s = scenario.hung.ended_at - float(scenario.hung.read("fault"))
    assert values(scenario.query("sum(meshdog_stall_gpu_seconds_total)")) == pytest.approx([lost[scenario.key]])
    assert 4 * (STALL_S - 0.5) < lost.pop(scenario.key) < 4 * (hung_s + 0.5)
    assert list(lost.values()) == [0]
    assert values(scenario.query("resets(meshdog_stall_gpu_seconds_total[5m])")) == [0, 0]


def test_every_node_gives_the_reports_figures_and_the_dashboards_count_them_once(scenario):
    report = scenario.nodes[1].json("report", scenario.verdict["id"])
    table = {row["metric"]["part"]: values([row])[0] for row in scenario.views["job"].panel("Time so far")}
    assert table.keys() == report["seconds"].keys()
    assert report["wall_s"] / 2 < sum(table.values()) < 1.5 * report["wall_s"]
    stalled = values(scenario.query(f'meshdog_job_time_seconds{{job_key="{scenario.key}", part="stalled"}}'))
    assert stalled == pytest.approx([report["seconds"]["stalled"]] * 2, abs=STALL_S / 2)
    assert values(scenario.query("meshdog_job_attempts")) == [1] * 4
    least = scenario.views["fleet"].panel("Jobs that train least")
    useful = {row["metric"]["job_key"]: values([row])[0] for row in least}
    assert useful[scenario.key] == pytest.approx(table["training"] / sum(table.values()))
    assert {row["metric"]["cause"] for row in scenario.views["job"].panel("Why steps are slow")} == set(Cause.ALL)


def test_series_disappear_with_their_job_and_its_gpus_are_no_longer_watched(scenario):
    (key,) = {result["metric"]["job_key"] for result in scenario.query("meshdog_job_info")} - {scenario.key}
    assert values(scenario.query("sum(meshdog_gpu_watched)")) == [2]
    scenario.prometheus.wait(f'absent({{job_key="{key}", id=""}}) and on () sum(up) == 2')
    assert [node.metric("meshdog_gpu_watched") for node in scenario.nodes] == [0, 0]
