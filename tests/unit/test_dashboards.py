"""The shipped dashboards and rules, with no daemon."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from harness.prometheus import ROOT, SHIPPED, dashboards, need, promtool, rules

MODULES = ROOT / "tests" / "grafana" / "node_modules"
RULE_TESTS = ROOT / "tests" / "prometheus" / "rules_test.yml"
MISTAKES = [
    ("fleet", '"graphTooltip"', '"graphToolTip"'),
    ("fleet", '"colorMode": "value"', '"colorMode": "loud"'),
    ("fleet", '"showHeader"', '"showHeaders"'),
    ("job", '"fillOpacity"', '"fillOpacty"'),
    ("job", '"placement": "bottom"', '"placement": "under"'),
    ("job", '"refresh": 2', '"refresh": 9'),
    ("node", '"iconColor"', '"iconColour"'),
    ("node", '"unit"', '"units"'),
]


def as_typescript(dashboard):
    """Only a literal is checked for fields that its type lacks."""
    panels = dashboard["panels"]
    parts = [("Dashboard", dashboard | {"panels": []}), *((f"Panels['{each['type']}']", each) for each in panels)]
    lines = (f"export const part{n}: schema.{kind} = {json.dumps(part)};" for n, (kind, part) in enumerate(parts))
    return "import type * as schema from './schema';\n" + "\n".join(lines)


@pytest.mark.slow
def test_grafanas_schema_accepts_the_dashboards_and_rejects_each_mistake(tmp_path):
    if not MODULES.exists():
        pytest.skip("needs npm, with which `make test-all` installs Grafana's schema")
    (tmp_path / "node_modules").symlink_to(MODULES)
    (tmp_path / "schema.ts").write_text((MODULES.parent / "schema.ts").read_text())
    good = {f"{name}.ts": as_typescript(dashboard) for name, dashboard in dashboards().items()}
    bad = {f"bad{n}.ts": good[f"{name}.ts"].replace(old, new, 1) for n, (name, old, new) in enumerate(MISTAKES)}
    for name, text in (good | bad).items():
        (tmp_path / name).write_text(text)
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--lib", "es5"]
    command = [need("node"), MODULES / "typescript" / "bin" / "tsc", *flags, *good, *bad]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert set(re.findall(r"^(\S+?)\(\d+,\d+\): error", output, re.MULTILINE)) == set(bad), output


def test_the_json_is_what_its_generator_writes(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools" / "dashboards", tmp_path], check=True)
    written, shipped = ({p.name: p.read_text() for p in each.iterdir()} for each in (tmp_path, SHIPPED / "grafana"))
    assert written == shipped, "run `python tools/dashboards`"


def test_every_variable_and_link_leads_somewhere_and_every_panel_is_described():
    variables = {each["uid"]: {one["name"] for one in each["templating"]["list"]} for each in dashboards().values()}
    for dashboard in dashboards().values():
        text = json.dumps(dashboard)
        assert set(re.findall(r"\$\{?([a-z]\w*)", text)) == variables[dashboard["uid"]]
        links = re.findall(r"/d/([\w-]+)\?var-(\w+)=", text)
        assert links
        assert all(name in variables[uid] for uid, name in links)
        for panel in (panel for panel in dashboard["panels"] if panel["type"] != "row"):
            assert panel["description"]
            assert '"unit"' in json.dumps(panel["fieldConfig"])
            assert panel["datasource"]["uid"] == "${datasource}"


def test_promtool_accepts_the_configuration_and_passes_the_rules_tests():
    for arguments in (("check", "config", SHIPPED / "prometheus" / "prometheus.yml"), ("test", "rules", RULE_TESTS)):
        done = promtool(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr


def test_every_rule_is_tested_is_on_the_page_and_says_what_to_do():
    page = (ROOT / "docs" / "metrics.md").read_text()
    listed = dict(re.findall(r"^\| `(Meshdog\w+)` \| (\w+) \|", page, re.MULTILINE))
    assert listed == {rule["alert"]: rule["labels"]["severity"] for rule in rules()}
    assert set(re.findall(r'alertname="(\w+)"', RULE_TESTS.read_text())) == set(listed)
    assert all(set(rule["annotations"]) == {"summary", "next_action"} for rule in rules())


def test_grafana_is_provisioned_with_the_scrape_interval_and_the_folder_that_the_page_names():
    provider, source, prometheus = (
        yaml.safe_load((SHIPPED / name).read_text())
        for name in (
            "provisioning/dashboards/meshdog.yml",
            "provisioning/datasources/meshdog.yml",
            "prometheus/prometheus.yml",
        )
    )
    assert source["datasources"][0]["jsonData"]["timeInterval"] == prometheus["global"]["scrape_interval"]
    assert provider["providers"][0]["options"]["path"] in (ROOT / "docs" / "metrics.md").read_text()
