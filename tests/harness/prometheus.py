"""A real Prometheus on loopback, and the shipped dashboards' queries as Grafana would send them."""

import json
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from harness.processes import free_port, wait_for

ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "dashboards"
RULES = SHIPPED / "prometheus" / "meshdog.rules.yml"


def need(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


def promtool(*arguments, **options):
    return subprocess.run([need("promtool"), *arguments], capture_output=True, text=True, **options)


def dashboards():
    return {path.stem.removeprefix("meshdog-"): json.loads(path.read_text()) for path in SHIPPED.glob("grafana/*.json")}


def rules(kind="alert"):
    """Return the alerting rules, or with "record" the recording rules."""
    return [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"] if kind in rule]


class Prometheus:
    """It has the shipped configuration, but for the targets and the intervals."""

    def __init__(self, folder, targets):
        config = yaml.safe_load((SHIPPED / "prometheus" / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
        config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(RULES, folder)
        self.address = f"127.0.0.1:{free_port()}"
        command = [need("prometheus"), "--config.file=prometheus.yml", f"--web.listen-address={self.address}"]
        with open(folder / "prometheus.txt", "wb") as log:
            subprocess.Popen([*command, "--storage.tsdb.path=tsdb"], cwd=folder, stdout=log, stderr=log)
        output = (folder / "prometheus.txt").read_text
        wait_for(lambda: "ready to receive web requests" in output(), output, interval=0.05)

    def api(self, path, **parameters):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}") as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def query(self, query, **when):
        return self.api("query", query=query, **when)["result"]

    def wait(self, query):
        return wait_for(lambda: self.query(query), query, interval=0.1)


class Viewer:
    """Stands in for Grafana: one dashboard over a time range of whole seconds, with a choice for its variable."""

    def __init__(self, prometheus, dashboard, start, end, **chosen):
        self._prometheus, self.dashboard, self._start, self._end = prometheus, dashboard, start, end
        self._macros = {"$__range": f"{end - start}s", "$__rate_interval": "4s", "${__to:date:seconds}": str(end)}
        self._macros |= {f"${name}": value for name, value in chosen.items()}

    def run(self, query, instant=True):
        for macro, value in self._macros.items():
            query = query.replace(macro, value)
        if instant:
            return self._prometheus.query(query, time=self._end)
        return self._prometheus.api("query_range", query=query, start=self._start, end=self._end, step=1)["result"]

    def panel(self, title):
        """The result of its first query."""
        found = (each for each in self.dashboard["panels"] if each["title"] == title and each["type"] != "row")
        target = next(found)["targets"][0]
        return self.run(target["expr"], target.get("instant"))

    def choices(self, name):
        """Values by their text."""
        variable = next(each for each in self.dashboard["templating"]["list"] if each["name"] == name)
        results = self.run(re.fullmatch(r"query_result\((.+)\)", variable["query"])[1])
        lines = ("{" + ", ".join(f'{k}="{v}"' for k, v in each["metric"].items()) + "} 1 0" for each in results)
        pattern = variable["regex"].strip("/").replace("(?<", "(?P<")
        return {found["text"]: found["value"] for line in lines if (found := re.search(pattern, line))}

    def marks(self, name):
        """An annotation's events: each one's time in seconds, and its labels."""
        annotation = next(each for each in self.dashboard["annotations"]["list"] if each["name"] == name)
        results = self.run(annotation["expr"], instant=False)
        return [(float(at) / 1000, each["metric"]) for each in results for at in {at for _, at in each["values"]}]
