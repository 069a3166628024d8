"""Where users see a job's saves: `status`, the live views, metrics, incidents and alerts."""

import re
import signal

from harness.daemons import Daemon
from harness.jobs import Job
from harness.live_views import Terminal, chromium
from harness.saves import PATIENT, ask_to_save, training

GAUGES = ["meshdog_job_last_save_step", "meshdog_job_last_save_age_seconds", "meshdog_job_steps_since_last_save"]


def test_the_last_save_is_shown_from_the_first_one_on_outlasts_the_daemon_and_is_in_the_verdict(folder):
    node = Daemon(folder, "node0").ready()
    job = training(Job(folder, [node], "train_and_save()", size=2, timeouts=PATIENT | {"stall": 60}))
    assert "no save in this attempt" in node.run("status").stdout
    fresh = node.get("/metrics")
    assert not re.search(rf"(?m)^({'|'.join(GAUGES)})", fresh)
    for action, kind in [("killed", "preempted"), ("observed", "preempted"), ("warned", "save_warning")]:
        assert f'meshdog_incidents_total{{action="{action}",kind="{kind}"}} 0' in fresh

    step = ask_to_save(node, job)["step"]
    job.advance(3)
    node.process.kill()
    node.restart()
    training(job)
    job.wait(lambda: all(map(node.metric, GAUGES)), "the new daemon to show the save", interval=0.05)
    assert node.metric(GAUGES[0]) == step
    shown = rf"\d+ steps since the last save, at step {step}, \S+ ago"
    assert re.search(shown, node.run("status").stdout)

    job.signal(signal.SIGKILL, [1])
    save = job.verdict("crash", [1])["last_save"]
    assert re.search(shown, node.run("explain").stdout)
    assert f"({save['steps_since']} steps since the last save)" in node.run("incidents").stdout


def test_a_failed_save_is_a_warning_and_a_stop_does_not_look_like_a_failure(folder):
    node = Daemon(folder, "node0").ready()
    body = """
    for step in steps():
        if os.path.exists("mended"):
            save_if_asked(step)
        else:
            watchdog.should_save()
    """
    job = Job(folder, [node], body, size=2, timeouts=PATIENT | {"stall": 60})
    job.watched()
    job.advance(2)
    assert not ask_to_save(node, job)["saved"]
    assert node.metric("meshdog_job_warning", kind="save_warning") == 1
    with chromium() as browser:
        browser.open(node.http)
        browser.shows(".job .notice", "save warning no save was confirmed")
        browser.shows(".job .last-save", "no save in this attempt")

        job.touch("mended")
        job.advance(2)
        step = ask_to_save(node, job, "--stop")["step"]
        assert job.statuses() == [75, 75], job.log()
        saved = f"0 steps since the last save, at step {step},"
        browser.shows(".job.warn", "rank 0 done · node0 rank 1 done · node0")
        browser.shows(".job.warn .last-save", saved)
        assert saved in browser.shows("#incidents li", "stopped preempted")
        assert (browser.texts(".bad"), browser.console_messages()) == ([], [])
    Terminal("--socket", node.socket).shows(saved, "1 ✓ done", "stopped preempted")
    assert node.metric("meshdog_job_local_ranks", state="exited") == 2
    assert node.metric("meshdog_job_last_save_step") == step
    assert f"stopped  preempted  {job.name}: every rank saved at step {step}" in node.run("explain").stdout
