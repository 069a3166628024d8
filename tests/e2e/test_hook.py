"""The hook never blocks, raises or changes what a trainer does."""

import signal
import subprocess
import sys

import pytest
from harness.daemons import Daemon
from harness.jobs import SHORT
from harness.processes import clean_env


def python(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=clean_env(**env), timeout=60)


@pytest.mark.parametrize(
    "ending", ["pass", "sys.exit(3)", "sys.exit('why')", "os._exit(4)", "raise ValueError('mine')", "raise SystemExit"]
)
def test_with_no_daemon_there_is_one_notice_and_nothing_else_changes(folder, ending):
    code = f"""if True:
        import os, sys, time, watchdog
        for step in range(10):
            with watchdog.phase("load"):
                time.sleep(0.05)
            watchdog.beat(step)
            print(step, flush=True)
        {ending}
    """
    watched = python(code, MESHDOG_SOCKET=folder / "absent.sock")
    bare = python(code, MESHDOG_DISABLE=1)
    notice, _, rest = watched.stderr.partition("\n")
    assert notice.startswith("meshdog: no daemon found at MESHDOG_SOCKET=")
    assert (watched.stdout, rest, watched.returncode) == (bare.stdout, bare.stderr, bare.returncode)


@pytest.mark.parametrize(("restart", "status"), [(True, 75), (False, 76)])
@pytest.mark.parametrize("disable", [0, 1])
def test_abort_exits_non_zero_with_no_daemon_even_from_a_thread(folder, restart, status, disable):
    code = f"""if True:
        import threading, time, watchdog
        print("buffered")
        threading.Thread(target=watchdog.abort, args=("loss is NaN", {restart})).start()
        time.sleep(3600)
    """
    done = python(code, MESHDOG_SOCKET=folder / "absent.sock", MESHDOG_DISABLE=disable)
    assert (done.returncode, done.stdout) == (status, "buffered\n")
    assert "loss is NaN" in done.stderr


def test_the_hook_records_when_it_saw_the_latest_progress_and_never_an_earlier_time(folder):
    code = """if True:
        import time, watchdog
        from collectors.heartbeats import read_heartbeat
        from watchdog.hook import calls
        for make_progress in (watchdog.beat, watchdog.beat, watchdog.phase("save").__enter__):
            before = time.monotonic()
            make_progress()
            while (seen_at := read_heartbeat(calls._client._memory.cells_file.number).progress_seen_at) is None:
                time.sleep(0.001)
            assert before <= seen_at <= time.monotonic()
        print("dated")
    """
    done = python(code, MESHDOG_SOCKET=folder / "absent")
    assert done.stdout == "dated\n", done.stderr


def test_importing_starts_nothing_and_loads_only_the_standard_library():
    code = """if True:
        import _thread, os, sys
        before = set(sys.modules), os.listdir("/proc/self/fd"), sys.exit, os._exit
        import watchdog
        assert (os.listdir("/proc/self/fd"), sys.exit, os._exit) == before[1:] and not _thread._count()
        watchdog.beat()
        print({name.partition(".")[0] for name in set(sys.modules) - before[0]} - sys.stdlib_module_names)
    """
    assert python(code).stdout == "{'watchdog'}\n"


def test_any_step_is_accepted_and_numbers_become_the_label(gloo):
    body = """
        import numpy
        class Hostile:
            def __getattr__(self, name):
                raise RuntimeError(name)
            __int__ = __index__ = lambda self: os._exit(9)
        odd = [10**30, None, "epoch 3", float("nan"), float("inf"), -10**30, 1e300, b"", [1], True, Hostile()]
        odd += [numpy.ones(3), numpy.str_("x"), torch.ones(3), torch.ones(1, device="meta"), torch.tensor(float("nan"))]
        for step in odd:
            watchdog.beat(step)
        for index, step in enumerate([-5, 6.7, numpy.int64(7), torch.tensor(8), 2**63 - 1]):
            while not os.path.exists(f"seen-{index}"):
                watchdog.beat(step)
                time.sleep(0.01)
    """
    job = gloo(body, size=1)
    for index, label in enumerate([-5, 6, 7, 8, 2**63 - 1]):
        job.wait(lambda: job.nodes[0].status(job).get("step") == label, label)  # noqa: B023
        job.touch(f"seen-{index}")
    assert (job.statuses(), job.log()) == ([0], "")


def test_beats_go_on_while_the_daemon_is_absent_frozen_killed_and_restarted(plain, folder):
    body = """
        done = 0
        while not os.path.exists("hang"):
            with watchdog.phase("step"):
                watchdog.beat(done)
            done += 1
            if done % 20000 == 0:
                print(done, flush=True)
        sleep_for_ever()
    """
    node = Daemon(folder, "node0").ready()
    node.process.terminate()
    node.process.wait()
    job = plain(body, nodes=[node], size=1)

    def goes_on():
        lines = job.log().count("\n")
        job.wait(lambda: job.log().count("\n") > lines + 3, "more beats")

    goes_on()
    node.start()
    node.ready()
    job.watched()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        node.process.send_signal(number)
        goes_on()
    node.process.wait()
    node.start()
    node.ready()
    job.watched()
    job.touch("hang")
    job.assert_ended("hang", [0])
    assert job.log().count("no daemon found") == 1


@pytest.mark.parametrize("ending", ["pass", "raise ValueError"])
def test_a_frozen_daemon_does_not_hold_a_trainers_pipes_open(folder, ending):
    node = Daemon(folder, "node0").ready()
    node.process.send_signal(signal.SIGSTOP)
    done = python(f"import watchdog\nwatchdog.beat()\nprint('trained')\n{ending}", MESHDOG_SOCKET=node.socket)
    assert done.stdout == "trained\n"
    assert "meshdog" not in done.stderr


def test_the_hook_keeps_none_of_the_trainers_objects_alive(plain):
    body = """
        import gc, weakref
        gc.disable()
        class Tensor:
            pass
        def step():
            tensor = Tensor()
            time.sleep(0.4)
            return weakref.ref(tensor)
        watchdog.beat()
        reference = step()
        time.sleep(0.2)
        assert reference() is None
    """
    plain(body, size=2, timeouts={}).assert_left_alone()


def test_the_trainers_signal_handlers_stay_its_own(plain):
    body = """
        signal.signal(signal.SIGRTMAX - 3, lambda *_: mark("handled"))
        before = [signal.getsignal(number) for number in signal.valid_signals()]
        warm_up()
        assert before == [signal.getsignal(number) for number in signal.valid_signals()]
        os.kill(os.getpid(), signal.SIGRTMAX - 3)
        wait_for("handled")
    """
    plain(body, size=2).assert_left_alone()


@pytest.mark.parametrize(
    ("variable", "value", "warning", "mode", "limit_s"),
    [
        ("MESHDOG_TIMEOUT_STALL", "soon", "MESHDOG_TIMEOUT_STALL: 'soon' is not a duration", "enforce", 1800),
        ("MESHDOG_TIMEOUT_STALL", "0", "MESHDOG_TIMEOUT_STALL: 0 would end every job", "enforce", 1800),
        ("MESHDOG_TIMEOUT_STAL", "1", "did you mean MESHDOG_TIMEOUT_STALL?", "enforce", 120),
        ("MESHDOG_TIMEOUT_STAL", "10 min", "did you mean MESHDOG_TIMEOUT_STALL?", "enforce", 600),
        ("MESHDOG_MODE", "gentle", "MESHDOG_MODE: 'gentle' is not a mode", "observe", 120),
        ("MESHDOG_MAX_STEP_SKEW", "-1", "MESHDOG_MAX_STEP_SKEW: '-1' is not a number of steps", "enforce", 120),
        ("MESHDOG_DISABLE", "banana", "MESHDOG_DISABLE: 'banana' is neither 1 nor 0", "enforce", 120),
    ],
)
def test_a_wrong_variable_gets_a_warning_and_never_ends_the_job_sooner(plain, variable, value, warning, mode, limit_s):
    job = plain("watchdog.beat(0); wait_for('go')", size=1, timeouts={}, env={variable: value})
    status = job.watched()
    job.wait(lambda: warning in job.log(), "the warning")
    job.touch("go")
    assert (status["mode"], status["budget"]["limit_s"]) == (mode, limit_s)
    assert (job.statuses(), job.log().count("\n")) == ([0], 1)


def test_a_wrong_rank_or_phase_timeout_gets_a_warning(nodes):
    code = "import watchdog\nwith watchdog.phase('save', timeout='ages'): watchdog.beat()"
    done = python(code, MESHDOG_SOCKET=nodes[0].socket, RANK="first", WORLD_SIZE=2)
    assert done.returncode == 0
    assert "rank 'first' of world size '2' is not valid" in done.stderr
    assert "timeout of phase 'save': 'ages' is not a duration" in done.stderr


def test_init_takes_the_identity_from_its_arguments(plain):
    body = """
        name = os.environ.pop("MESHDOG_JOB")
        del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        watchdog.init(job=name, rank=RANK, world_size=WORLD)
        train(sleep_for_ever)
    """
    plain(body).assert_ended("hang", [3])


def test_variables_that_are_set_late_refine_the_identity(plain):
    body = """
        late = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")}
        watchdog.init()
        time.sleep(0.5)
        os.environ.update(late)
        sync()
        time.sleep(0.5)
        train(sleep_for_ever)
    """
    plain(body).assert_ended("hang", [3])


def test_a_parent_that_only_spawns_the_ranks_is_not_taken_for_an_idle_job(plain):
    body = """
        watchdog.init()
        if WORLD == 1:
            envs = [os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
            children = [subprocess.Popen([sys.executable, "train.py"], env=env) for env in envs]
            sys.exit(max(child.wait() for child in children))
        warm_up(20)
        with watchdog.phase("rest"):
            time.sleep(4)
    """
    job = plain(body, size=1, timeouts=SHORT | {"startup": 2})
    assert (job.statuses(), job.nodes[0].verdicts(job)) == ([0], [])


def test_reading_the_collectives_of_a_paused_rank_imports_no_more_of_torch(plain, nodes):
    body = """
        before = {name for name in sys.modules if name.startswith("torch")}
        warm_up()
        with watchdog.phase("rest"):
            wait_for("looked")
        assert {name for name in sys.modules if name.startswith("torch")} == before
        assert torch._inductor
    """
    job = plain(body, nodes=nodes[:1], size=1, env={"TEST_TORCH": 1})
    job.watched()
    job.wait(lambda: nodes[0].json("stacks", job.name)["jobs"][0]["evidence"]["collectives"], "a full dump")
    job.touch("looked")
    job.assert_left_alone()


def test_the_hook_ticks_slowly_only_while_its_rank_trains_with_long_timeouts(plain, nodes):
    body = """
        from watchdog.hook import calls
        def train_until(is_slow):
            for _ in steps(together=None):
                if calls.current_client()._ticks_slowly == is_slow:
                    return
        watchdog.init()
        assert not calls.current_client()._ticks_slowly
        train_until(is_slow=True)
        with watchdog.phase("load", timeout=30):
            train_until(is_slow=False)
        train_until(is_slow=True)
    """
    plain(body, nodes=nodes[:1], size=1, timeouts={}).assert_left_alone()
