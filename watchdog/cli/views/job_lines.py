"""The sentences about a job that `status` and `status --watch` share. An older daemon gives no data for them."""

import math

from watchdog.cli.views import Json
from watchdog.core import fmt


def step_text(job: Json) -> str:
    """Return "step 29", or "30 steps since launch" if that number is only meshdog's count."""
    return f"{fmt.count(job['step'] + 1, 'step')} since launch" if job.get("step_is_counted") else f"step {job['step']}"


def late_text(job: Json) -> str:
    """Say which nodes' answers are late, and what is shown in their place, or return "" if none is."""
    if not (late := job.get("late")):
        return ""
    nodes = fmt.names(late["nodes"], 3) if len(late["nodes"]) == late["count"] else fmt.count(late["count"], "node")
    if late["age_s"] is None:
        return f"no answer from {nodes} yet, so the suspect and the time left are not known"
    return f"no answer from {nodes} yet; showing the last one, from {fmt.duration(late['age_s'])} ago"


def shows_budget(job: Json) -> bool:
    """Return whether the job's timeout is worth showing: the job does not run, and no late ranks are missing."""
    late = job.get("late")
    return bool(job["budget"]) and job["state"] != "running" and not (late and late["age_s"] is None)


def budget_now(job: Json) -> Json:
    """Return the budget of a job in the overview, with the time since the daemon read it added."""
    budget: Json = job["budget"]
    return budget | {"used_s": min(budget["used_s"] + job.get("age_s", 0), budget["limit_s"] or math.inf)}


def slowdown_texts(job: Json) -> list[str]:
    """Return a line such as "12% input (rank 3) at train.py:40" for each cause of slow steps."""
    texts = []
    for found in job.get("slowdowns", ()):
        count = found["rank_count"] or len(found["ranks"])
        who = fmt.ranks(found["ranks"]) if 0 < count == len(found["ranks"]) else fmt.count(count, "rank")
        text = f"{found['share']:.0%} {found['cause'].replace('_', ' ')}" + (f" ({who})" if count else "")
        texts.append(f"{text} at {found['place']}" if found.get("place") else text)
    return texts
