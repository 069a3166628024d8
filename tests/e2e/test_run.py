"""`meshdog run` and `init(daemon=True)`, around plain commands."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection

import psutil
import pytest
from harness.daemons import MESHDOG, meshdog
from harness.failing_calls import short_of_descriptors
from harness.jobs import SHORT
from harness.processes import clean_env, free_port, is_running, wait_for
from harness.sidecars import RUN, Launch

PYTHON = sys.executable
BEATS = """
    import os, sys, time, watchdog
    rank = int(os.environ.get("RANK", 0))
    watchdog.init(daemon="DAEMON" in os.environ)
    open(f"pid-{rank}", "w").write(str(os.getpid()))
    step = 0
    while not os.path.exists("finish"):
        watchdog.beat(step := step + 1)
        time.sleep(0.03)
        if rank == 1 and os.path.exists("fault"):
            exec(os.environ["FAULT"])
    open(f"finished-{rank}", "w").close()
"""


def sidecar_of(process):
    return next(child for child in psutil.Process(process.pid).children() if "serve_run" in " ".join(child.cmdline()))


def wait_for_job(launch, ranks=2):
    """Return the job from `meshdog status` once it steps. With no --socket, `status` finds this user's sidecars."""

    def find():
        done = meshdog("status", "--json")
        jobs = json.loads(done.stdout)["jobs"] if done.returncode == 0 else []
        return [job for job in jobs if job["job"] == launch.name and job["ranks_seen"] == ranks and job["step"]]

    return launch.wait(find, "the job in `status`")[0]


def start_with_fault(folder, fault, shell=None, **options):
    """Start two ranks, and once they step, make rank 1 execute `fault`."""
    command = [*RUN, "sh", "-c", shell] if shell else [*RUN, PYTHON, "train.py"]
    launch = Launch(folder, BEATS, FAULT=fault, **options).rank(0, command=command).rank(1, command=command)
    wait_for_job(launch)
    (launch.folder / "fault").touch()
    return launch


@pytest.mark.parametrize(("script", "status"), [("exit 3", 3), ("kill -9 $$", 137), ("true", 0)])
def test_streams_descriptors_and_status_pass_through(folder, script, status):
    reader, writer = os.pipe()
    command = ["bash", "-c", f'cat; echo "$0" >&2; echo extra >&{writer}; yes | head -0; {script}', "--mode"]
    done = meshdog("run", "--", *command, input="in\n", pass_fds=[writer], env=clean_env(**Launch(folder).env))
    assert (done.returncode, done.stdout, done.stderr, os.read(reader, 9)) == (status, "in\n", "--mode\n", b"extra\n")


def test_a_command_that_does_not_exist_gets_one_line_and_127(folder):
    done = meshdog("run", "no-such-program", env=clean_env(**Launch(folder).env))
    assert (done.returncode, done.stderr.count("\n")) == (127, 1)
    assert "cannot run no-such-program" in done.stderr


def test_a_signal_arrives_once_whether_it_is_sent_to_meshdog_or_to_the_whole_group(folder):
    script = """
        import signal
        wanted = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM}
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        print("ready", flush=True)
        while (number := signal.sigwait(wanted)) != signal.SIGTERM:
            print(number.name, flush=True)
    """
    launch = Launch(folder, script).start("setsid", *RUN, PYTHON, "train.py")
    launch.wait(launch.log, "the command")
    pid = launch.processes[0].pid
    os.kill(pid, signal.SIGSTOP)  # So that a second signal could not merge with the first.
    os.killpg(pid, signal.SIGUSR1)
    launch.wait(lambda: "SIGUSR1" in launch.log(), "the group's signal")
    os.kill(pid, signal.SIGCONT)
    os.kill(pid, signal.SIGUSR2)
    launch.wait(lambda: "SIGUSR2" in launch.log(), "the signal that is passed on")
    os.kill(pid, signal.SIGTERM)
    assert (launch.statuses(), launch.log()) == ([0], "ready\nSIGUSR1\nSIGUSR2\n")


def test_orphans_are_adopted_and_reaped(folder):
    launch = Launch(folder).start(*RUN, "sh", "-c", "(sleep 60 & echo $! > new; mv new orphan); sleep 60")
    orphan = psutil.Process(int(launch.read("orphan")))
    wait_for(lambda: orphan.ppid() == launch.processes[0].pid, "the adoption")
    orphan.kill()
    wait_for(lambda: not psutil.pid_exists(orphan.pid), "the zombie to be reaped")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"MESHDOG_TIMEOUT_STALL": "soon"}, "MESHDOG_TIMEOUT_STALL: 'soon' is not a duration"),
        ({"MESHDOG_KEY_FILE": "/nowhere"}, "key_file: cannot read /nowhere"),
        ({"MESHDOG_KEY": "secret"}, "MESHDOG_KEY: it is not one line of 16"),
        ({"MESHDOG_BIND": "127.0.0.1", "XDG_CONFIG_HOME": "/proc/none"}, "cannot make /proc/none"),
        ({"MESHDOG_BIND": "203.0.113.1"}, "the command runs without it"),
    ],
)
def test_a_wrong_setting_is_named_and_the_command_runs_on(folder, env, words):
    launch = Launch(folder, **env).start(*RUN, "sh", "-c", "exit 5")
    assert launch.statuses() == [5]
    assert words in launch.log()
    assert "secret" not in launch.log()


def test_the_command_runs_on_when_the_sidecar_dies(folder):
    launch = Launch(folder, BEATS).rank(0, size=1)
    launch.read("pid-0")
    sidecar_of(launch.processes[0]).kill()
    launch.wait(lambda: "the command runs on without it" in launch.log(), "the notice")
    (launch.folder / "finish").touch()
    launch.assert_finished(1)


def test_a_crash_ends_both_nodes_with_75_and_says_where_the_evidence_is(folder):
    launch = start_with_fault(folder, "1 / 0", MESHDOG_TERMINATION_LOG=folder / "termination")
    incident = launch.assert_ended("crash", [1])
    assert f"the evidence is in {launch.folder}/node0/incidents/{incident['id']}.json" in launch.log(0)
    assert "ZeroDivisionError" in (folder / "termination").read_text()
    assert (launch.folder / "config/meshdog/mesh.key").stat().st_mode & 0o777 == 0o600


def test_a_final_abort_gives_76_and_ends_a_shell_that_would_start_again(folder):
    shell = f"until {PYTHON} train.py; do sleep 300; done"
    launch = start_with_fault(folder, "watchdog.abort('NaN', restart=False)", shell, timeouts=SHORT | {"stall": 600})
    launch.assert_ended("abort", [1], [76, 76])


def test_a_launcher_that_idles_after_the_verdict_is_ended(folder):
    shell = f"{PYTHON} train.py; sleep 600"
    launch = start_with_fault(folder, "1 / 0", shell)
    launch.assert_ended("crash", [1])
    assert "started no new rank" in launch.log(0)


def test_a_launcher_that_idles_is_ended_although_the_sidecar_was_short_of_descriptors(folder):
    launch = start_with_fault(
        folder, "1 / 0", f"{PYTHON} train.py; echo > alone-$RANK; until [ -e rest ]; do :; done; sleep 600"
    )
    launch.read("alone-0")
    time.sleep(SHORT["grace"])
    with short_of_descriptors(sidecar_of(launch.processes[0]).pid, 0):
        time.sleep(1)
    (launch.folder / "rest").touch()
    launch.assert_ended("crash", [1])


def test_a_sidecar_that_is_short_of_descriptors_as_meshdog_run_is_killed_still_leaves_with_the_command(folder):
    launch = Launch(folder, BEATS).rank(0, size=1)
    wait_for_job(launch, ranks=1)
    sidecar = sidecar_of(launch.processes[0])
    with short_of_descriptors(sidecar.pid, 0):
        launch.processes[0].kill()
        time.sleep(1)
    (launch.folder / "finish").touch()
    launch.wait(lambda: not is_running(sidecar.pid), "the sidecar to leave", timeout=30)
    assert "Traceback" not in launch.log()


def test_a_launcher_that_restarts_its_ranks_and_succeeds_exits_with_0(folder):
    shell = f"{PYTHON} train.py || {PYTHON} train.py"
    launch = start_with_fault(folder, "os.remove('fault'); 1 / 0", shell, timeouts=SHORT | {"stall": 60})
    launch.wait(lambda: wait_for_job(launch)["attempt"] == 2, "the second attempt")
    (launch.folder / "finish").touch()
    assert launch.statuses() == [0, 0], launch.log()
    assert [verdict["kind"] for verdict in launch.verdicts()] == ["crash", "crash"]


def test_a_node_whose_sidecar_has_left_is_still_known_to_have_left_early(folder):
    launch = start_with_fault(folder, "sys.exit(0)", timeouts=SHORT | {"busy": 3600})
    assert launch.wait(lambda: launch.processes[1].poll() is not None, "the early leaver")
    job = wait_for_job(launch)
    assert "exited with status 0" in str(job["ranks"])
    assert job["warnings"] == []


def test_a_launcher_that_is_killed_under_its_ranks_is_named(folder):
    launch = Launch(folder, BEATS).rank(0).rank(1, command=[*RUN, "sh", "-c", f"{PYTHON} train.py; true"])
    wait_for_job(launch)
    psutil.Process(int(launch.read("pid-1"))).parent().kill()
    assert "the launcher on node1 was killed by SIGKILL" in launch.assert_ended("crash", [1])["summary"]
    assert not is_running(int(launch.read("pid-1")))


def fake_torchrun(launch, index, script, nodes="2"):
    """Start a shell script with PET_ variables, so that it counts as a torchrun that waits at its rendezvous."""
    options = {"PET_NNODES": nodes, "PET_NODE_RANK": index, "PET_NPROC_PER_NODE": 2, "PET_MASTER_PORT": launch.port}
    return launch.start(*RUN, "sh", "-c", script, **options)


@pytest.mark.parametrize("dying", [0, 1])
def test_a_launcher_that_dies_before_any_rank_ends_the_others(folder, dying):
    launch = Launch(folder, timeouts=SHORT | {"stall": 600, "startup": 600, "deadlock": 10})
    for index in range(2):
        fake_torchrun(launch, index, "exit 2" if index == dying else "sleep 600")
    incident = launch.assert_ended("crash", [2 * dying, 2 * dying + 1])
    assert f"the launcher on node{dying} exited with status 2 before training began" in incident["summary"]
    (attempt,) = launch.report()["history"]
    assert (attempt["outcome"], attempt["incident"], attempt["steps"]) == ("failed", incident["id"], 0)


def test_a_launcher_that_dies_before_the_coordinator_has_started_ends_the_others(folder):
    launch = Launch(folder, timeouts=SHORT | {"stall": 600, "startup": 600, "deadlock": 30})
    with launch.first_port_taken():
        fake_torchrun(launch, 1, "exit 2").wait(lambda: "ending job" in launch.log(), "its verdict")
    fake_torchrun(launch, 0, "sleep 600").assert_ended("crash", [2, 3])


def test_an_elastic_job_that_can_do_without_a_dead_launcher_is_left_alone(folder):
    launch = fake_torchrun(Launch(folder), 0, "touch up; until [ -e finish ]; do sleep 0.1; done", nodes="1:2")
    launch.wait((launch.folder / "up").exists, "the first node")
    fake_torchrun(launch, 1, "exit 2", nodes="1:2").processes[1].wait()
    assert launch.processes[0].poll() is None
    (launch.folder / "finish").touch()
    assert (launch.statuses(), launch.verdicts()) == ([0, 2], [])


@pytest.mark.parametrize(
    ("present", "words"), [([0, 1], "1 of 3 never checked in (number 2)"), ([], "no meshdog process of this")]
)
def test_a_node_that_never_comes_is_a_startup_verdict(folder, present, words):
    launch = Launch(folder, timeouts=SHORT | {"startup": 3}).on_own_address()
    for index in present:
        fake_torchrun(launch, index, "sleep 600", nodes="3")
    if not present:
        launch.start(*RUN, "sleep", "600", PET_NNODES=2, PET_NODE_RANK=1, PET_MASTER_ADDR="127.0.0.9")
    assert words in launch.assert_ended("startup", [])["summary"]


def test_a_node_that_expects_more_nodes_than_the_first_stores_and_counts_its_verdict(folder):
    launch = Launch(folder, timeouts=SHORT | {"startup": 3, "grace": 600}).on_own_address()
    http = f"127.0.0.1:{free_port()}"
    options = {"PET_NNODES": 2, "PET_NODE_RANK": 0, "PET_MASTER_PORT": launch.port}
    launch.start(*RUN, "sh", "-c", "echo up > up; sleep 600", **options, MESHDOG_TIMEOUT_STARTUP=600).read("up")
    ignores_sigterm = ["sh", "-c", "trap '' TERM; sleep 600"]
    launch.start(*RUN[:-1], "--http", http, *ignores_sigterm, **options | {"PET_NNODES": 3, "PET_NODE_RANK": 1})
    incident = launch.wait(launch.verdicts, "the stored verdict", timeout=60)[0]
    assert (incident["kind"], len(incident["id"])) == ("startup", 10)
    assert "only 2 of 3 checked in" in incident["summary"]
    scraper = HTTPConnection(http, timeout=30)

    def is_counted():  # A verdict is counted only after it can no longer be replaced by a better one.
        scraper.request("GET", "/metrics")
        return b'meshdog_incidents_total{action="killed",kind="startup"} 1' in scraper.getresponse().read()

    launch.wait(is_counted, "the verdict in the metrics", timeout=30)


def test_an_unknown_config_key_and_a_taken_http_port_do_not_affect_other_settings(folder):
    (config := folder / "meshdog.toml").write_text('mode = "observe"\n[timeouts]\ngrase = 1')
    launch = Launch(folder, "import watchdog; watchdog.beat(1); 1 / 0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launch.start(*RUN[:-1], "--config", config, "--http", taken.getsockname()[1], PYTHON, "train.py")
        assert launch.statuses() == [1], launch.log()
    assert [verdict["action"] for verdict in launch.verdicts()] == ["observed"]
    assert "did you mean timeouts.grace?" in launch.log()
    assert "Serving no HTTP" in launch.log()


@pytest.mark.parametrize("is_starved", [False, True])
def test_a_launcher_that_works_is_not_ended_for_a_missing_node(folder, is_starved):
    busy = f"""
        import os, sys, time
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        end, _ = time.time() + 4, os.nice(int(sys.argv[1]))
        while time.time() < end:
            pass
    """
    launch = Launch(folder, busy, SHORT | {"startup": 1})
    if is_starved:
        launch.start(PYTHON, "train.py", 0)
    fake_torchrun(launch, 0, f"{PYTHON} train.py {19 * is_starved}")
    assert (launch.statuses(), launch.verdicts()) == ([0] * len(launch.processes), []), launch.log()


def test_keys_that_differ_are_reported_on_both_nodes_stderr(folder):
    launch = Launch(folder, BEATS)
    for rank in range(2):
        launch.rank(rank, XDG_CONFIG_HOME=launch.folder / f"home{rank}")
    launch.wait(lambda: all("has another key" in launch.log(index) for index in range(2)), "both notices")
    (launch.folder / "finish").touch()
    launch.assert_finished(2)


def test_eight_tasks_that_start_at_once_beside_a_service_and_another_job_share_one_new_key(folder, nodes):
    other, launch = Launch(folder, BEATS).rank(0).rank(1), Launch(folder, BEATS, FAULT="os._exit(1)")
    for rank in range(8):
        launch.rank(rank, size=8, node=f"node{rank // 4}", MESHDOG_SOCKET=nodes[0].socket)
    wait_for_job(launch, 8)
    (launch.folder / "fault").touch()
    assert launch.statuses() == [75] * 8
    assert {verdict["culprits"][0]["rank"] for verdict in launch.verdicts()} == {1}
    (other.folder / "finish").touch()
    other.assert_finished(2)
    assert "another key" not in launch.log() + other.log()


@pytest.mark.parametrize(
    ("ranks_and_sizes", "words"),
    [([(0, 3), (1, 3), (1, 3)], "more than one process is rank 1 of 3"), ([(0, 2), (1, 4)], "2 on node0, but 4 on")],
)
def test_duplicate_ranks_and_differing_world_sizes_are_named(folder, ranks_and_sizes, words):
    # All start before any registers, as when they import torch. One that starts later could be a replacement.
    script = f"""
        import glob, os, time, watchdog
        open(f"here-{{os.getpid()}}", "w").close()
        while len(glob.glob("here-*")) < {len(ranks_and_sizes)}:
            time.sleep(0.02)
        watchdog.init()
        time.sleep(600)
    """
    launch = Launch(folder, script, timeouts=SHORT | {"startup": 8})
    for rank, size in ranks_and_sizes:
        launch.rank(rank, size)
    launch.wait(lambda: words in launch.log(0) and not launch.verdicts(), "the notice, ahead of any verdict")
    assert launch.statuses() == [75] * len(ranks_and_sizes)
    assert all(words in str(verdict["notes"]) for verdict in launch.verdicts()), launch.verdicts()
    assert "--ntasks-per-node=1" in launch.verdicts()[0]["advice"]


def test_ranks_start_one_sidecar_for_their_node_which_leaves_after_them(folder):
    launch = Launch(folder, BEATS, DAEMON=1, FAULT="time.sleep(600)", MESHDOG_KEY="a key for this test only")
    for rank in range(4):
        launch.rank(rank, size=4, command=[PYTHON, "train.py"], node=f"node{rank // 2}")
    assert wait_for_job(launch, 4)["nodes"] == ["node0", "node1"]
    sidecars = [
        child
        for child in psutil.Process().children()
        if is_running(child.pid) and "serve_ranks" in str(child.cmdline())
    ]
    assert len(sidecars) == 2
    (launch.folder / "fault").touch()
    assert launch.statuses() == [-signal.SIGTERM] * 4
    assert psutil.wait_procs(sidecars, 60)[1] == []
    assert [verdict["culprits"] for verdict in launch.verdicts()] == [[{"rank": 1, "node": "node0"}]] * 2


def test_explain_finds_a_sidecars_incident_in_the_home_folder_after_the_sidecar_has_exited(folder):
    launch = Launch(folder, "import watchdog; watchdog.beat(1); 1 / 0")
    launch.start(*RUN, PYTHON, "train.py", MESHDOG_STATE_DIR=folder / "home/nodes/node0")
    assert launch.statuses() == [75]
    incident = launch.log().partition("meshdog explain ")[2].split()[0]
    assert "ZeroDivisionError" in meshdog("explain", incident, env=clean_env(MESHDOG_STATE_DIR=folder / "home")).stdout


def test_a_sites_own_sitecustomize_still_runs(folder):
    (folder / "sitecustomize.py").write_text("ANSWER = 42")
    env = clean_env(**Launch(folder).env, PYTHONPATH=folder)
    script = "import sys, sitecustomize; print(sitecustomize.ANSWER, 'watchdog' in sys.modules)"
    done = subprocess.run([*MESHDOG, "run", PYTHON, "-c", script], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("42 False\n", "")
