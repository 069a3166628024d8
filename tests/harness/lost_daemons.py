"""A job whose rank 0 loses its daemon at the very moment that it begins a healthy pause."""

import time

LOSES_ITS_DAEMON = """
    for step in steps():
        if RANK == 0 and os.path.exists("lose") and not os.path.exists("evaluating"):
            os.kill(*map(int, Path("lose").read_text().split()))
            mark("evaluating")
            while not os.path.exists("enough"):
                compute(0.1)
            mark("evaluated")
"""


def pass_time(job, seconds):
    until = time.monotonic() + seconds
    job.wait(lambda: time.monotonic() > until or len(job.running()) < job.size, "time to pass")


def lose_daemon_as_a_pause_begins(job, how, node_lost_s=2):
    """Return once the job has outlived `node_lost` three times over."""
    first, second = job.nodes
    job.watched(0), job.watched(1)
    job.advance(20)
    (job.folder / "lose.new").write_text(f"{first.process.pid} {how:d}")
    (job.folder / "lose.new").rename(job.folder / "lose")
    job.read("evaluating")
    pass_time(job, 3 * node_lost_s)
    assert (len(job.running()), second.verdicts(job)) == (job.size, [])
    status = second.status(job)
    assert (status["silent_nodes"], status["budget"]["name"]) == (["node0"], "busy")
