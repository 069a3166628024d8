"""The manual's links and names exist, and its examples for contributors work."""

import ast
import asyncio
import re
from pathlib import Path

import pytest

from watchdog.core import judge
from watchdog.core.samples import Error, RankReport
from watchdog.core.view import View
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.hardware.node_collector import HardwareState

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_walk_through_a_hang_names_code_that_exists():
    defined = set()
    for path in (*ROOT.glob("watchdog/**/*.py"), *ROOT.glob("collectors/*.py")):
        for node in ast.parse(path.read_text()).body:
            if name := getattr(node, "name", None):
                defined |= {f"{path.stem}.{name}", *(f"{name}.{getattr(part, 'name', '')}" for part in node.body)}
    walk = prose(ROOT / "docs/architecture.md").split("## A hang")[1].split("\n## ")[0]
    named = set(re.findall(r"`(\w+\.\w+)`", walk))
    assert len(named) > 20
    assert named - defined == set()


def example(name):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text())
    exec(next(block for block in blocks if name in block), found := {})
    return found[name]


def test_the_example_rule_gives_its_verdict_once_it_is_listed(monkeypatch):
    view = View(1, {0: RankReport(0, beats=5, quiet_s=6, thread_error=Error("ValueError"))})
    assert judge.judge(view).verdict is None
    monkeypatch.setattr(judge, "_TIMED_RULES", (example("judge_dead_thread"), *judge._TIMED_RULES))
    assert judge.judge(view).verdict.kind_name == "dead_thread"


def test_the_example_collector_gives_its_metric():
    collector = example("LoadCollector")(Settings(), HardwareState())
    asyncio.run(collector.collect())
    assert [sample.name for sample in collector.metrics(0)] == ["meshdog_load_average"]
