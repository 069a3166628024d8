"""Check the shipped dashboards and Prometheus rules, without running a daemon."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from harness.prometheus import ROOT, SHIPPED, dashboards, need, promtool, rules

MODULES = ROOT / "tests" / "grafana" / "node_modules"
RULE_TESTS = ROOT / "tests" / "prometheus" / "rules_test.yml"
# A dashboard, a piece of its JSON, and a wrong replacement that the schema must reject.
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
    """Return the dashboard and its panels as typed literals, because TypeScript finds unknown fields only in those."""
    panels = dashboard["panels"]
    parts = [("Dashboard", dashboard | {"panels": []}), *((f"Panels['{panel['type']}']", panel) for panel in panels)]
    lines = (f"export const part{n}: schema.{name} = {json.dumps(part)};" for n, (name, part) in enumerate(parts))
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
    written, shipped = (
        {file.name: file.read_text() for file in folder.iterdir()} for folder in (tmp_path, SHIPPED / "grafana")
    )
    assert written == shipped, "run `python tools/dashboards`"


def test_variables_and_links_resolve_and_every_panel_has_a_description():
    variables = {
        dashboard["uid"]: {variable["name"] for variable in dashboard["templating"]["list"]}
        for dashboard in dashboards().values()
    }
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


def test_every_rule_is_tested_and_documented_and_has_a_next_action():
    page = (ROOT / "docs" / "metrics.md").read_text()
    listed = dict(re.findall(r"^\| `(Meshdog\w+)` \| (\w+) \|", page, re.MULTILINE))
    assert listed == {rule["alert"]: rule["labels"]["severity"] for rule in rules()}
    assert set(re.findall(r'alertname="(\w+)"', RULE_TESTS.read_text())) == set(listed)
    assert all(set(rule["annotations"]) == {"summary", "next_action"} for rule in rules())


def test_grafana_provisioning_matches_the_scrape_interval_and_the_documented_folder():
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
