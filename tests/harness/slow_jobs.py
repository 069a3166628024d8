"""Jobs that run one of the loops in slow_steps.py."""

from harness.jobs import HERE


def slow_script(loop, share, fixed=False):
    imports = f"sys.path.append({str(HERE)!r})\nimport slow_steps\n"
    return f"{imports}slow_steps.run(slow_steps.{loop}, {share}, {fixed})\n"


def slowdowns(job, node=0):
    """Return what a node shows of the job's slowdowns, largest first."""
    return job.nodes[node].status(job).get("slowdowns", [])


def slowdown_of(job, cause, node=0):
    return next((slowdown for slowdown in slowdowns(job, node) if slowdown["cause"] == cause), None)
