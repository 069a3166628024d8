"""Scripts for plain ranks whose losses turn NaN when the test says so."""

# The last rank's loss is NaN while the file `nan` exists. While `quiet` exists it logs none, so no warning comes yet.
_LOG = """
def log(step):
    if LAST and os.path.exists("nan"):
        watchdog.log_loss(float("nan"))
    elif not (LAST and os.path.exists("quiet")):
        watchdog.log_loss(1 / (step + 2) + RANK)
"""
NAN_WHEN_TOLD = f"""{_LOG}
for step in steps():
    log(step)
"""
SAVES_AND_NAN_WHEN_TOLD = f"""{_LOG}
def note_the_time():
    with open(f"times-{{RANK}}", "a") as file:
        print(time.monotonic(), file=file)

for step in range(10**9):
    time.sleep(0.03)
    sync()
    watchdog.beat(step)
    log(step)
    save_if_asked(step, os.environ.get("EVERY"), note_the_time)
    if step == 3:
        Path(f"socket-{{RANK}}").write_text(os.environ["MESHDOG_SOCKET"])
"""


def open_kinds(node, job):
    return [warning["kind"] for warning in node.status(job).get("warnings", ())]


def wait_for_warning(job, kind, nodes=None):
    """Wait until the warning is open on every node, and return the first node's incident."""
    nodes = nodes or job.nodes
    job.wait(lambda: all(kind in open_kinds(node, job) for node in nodes), f"the {kind} warning", interval=0.1)
    return [incident for incident in nodes[0].incidents(job) if incident["kind"] == kind][-1]
