"""Grafana's JSON for the few kinds of panel that the dashboards use."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_KEEP = "${datasource:queryparam}&${__url_time_range}"
_LINKS = {
    "job_key": {"title": "This job", "url": f"/d/meshdog-job?var-job=${{__value.raw:percentencode}}&{_KEEP}"},
    "instance": {"title": "This node", "url": f"/d/meshdog-node?var-node=${{__value.raw:percentencode}}&{_KEEP}"},
}
_TITLES = {"job_name": "Job", "job_key": "Key", "node_name": "Node", "gpu": "GPU", "uuid": "UUID", "id": "Id"}
_COLOURS = {
    "green": ("running",),
    "blue": ("starting", "phase", "paused"),
    "light-blue": ("working",),
    "yellow": ("waiting",),
    "orange": ("idle", "stalled", "observed"),
    "purple": ("held",),
    "red": ("failed", "ending"),
    "gray": ("done", "exited", "ended"),
}


@dataclass(frozen=True)
class Column:
    title: str
    query: str
    unit: str = "none"


def _panel(kind: str, title: str, description: str, size: tuple[int, int], targets: list[Json], **rest: Any) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": description,
        "gridPos": {"w": size[0], "h": size[1]},
        "datasource": SOURCE,
        "targets": [{"refId": chr(ord("A") + index), **target} for index, target in enumerate(targets)],
        **rest,
    }


def _override(name: str, properties: Json) -> Json:
    return {
        "matcher": {"id": "byName", "options": name},
        "properties": [{"id": key, "value": value} for key, value in properties.items()],
    }


def row(title: str) -> Json:
    return {"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": {"w": 24, "h": 1}}


def stat(
    title: str, description: str, query: str, unit: str = "none", bad_from: float | None = None, name: str = ""
) -> Json:
    """With `name`, it shows those labels and not the value."""
    steps = [{"color": "text", "value": None}] + [{"color": "red", "value": bad_from}] * (bad_from is not None)
    defaults = {"unit": unit, "color": {"mode": "thresholds"}, "thresholds": {"mode": "absolute", "steps": steps}}
    options = {
        "reduceOptions": {"calcs": ["lastNotNull"]},
        "orientation": "auto",
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "textMode": "name" if name else "value",
        "wideLayout": True,
        "showPercentChange": False,
        "percentChangeColorMode": "standard",
    }
    targets = [{"expr": query, "instant": True, "range": False, "legendFormat": name or title}]
    config = {"defaults": defaults, "overrides": []}
    return _panel("stat", title, description, (3, 4), targets, fieldConfig=config, options=options)


def graph(
    title: str, description: str, queries: dict[str, str], unit: str, width: int = 12, states: bool = False
) -> Json:
    """`queries` are by legend. With `states`, series are stacked, and coloured by the state that names them."""
    custom = {"drawStyle": "line", "fillOpacity": 0, "showPoints": "never", "axisSoftMin": 0}
    overrides = []
    if states:
        custom |= {"fillOpacity": 70, "lineWidth": 0, "lineInterpolation": "stepAfter", "stacking": {"mode": "normal"}}
        for colour, names in _COLOURS.items():
            overrides += [_override(name, {"color": {"mode": "fixed", "fixedColor": colour}}) for name in names]
    config = {
        "defaults": {"unit": unit, "color": {"mode": "palette-classic"}, "custom": custom},
        "overrides": overrides,
    }
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    targets = [{"expr": query, "range": True, "legendFormat": legend} for legend, query in queries.items()]
    # Prometheus holds a point for each step of each series that a query reads, and refuses more than 50 million.
    rest = {"maxDataPoints": 300, "fieldConfig": config, "options": options}
    return _panel("timeseries", title, description, (width, 8), targets, **rest)


def table(
    title: str, description: str, labels: list[str], columns: list[Column], width: int = 12, rising: bool = False
) -> Json:
    """Rows are joined on the labels that all the columns have, and sorted by the first column."""
    values = {f"Value #{chr(ord('A') + index)}" if columns[1:] else "Value": each for index, each in enumerate(columns)}
    titles = {label: _TITLES.get(label, label.replace("_", " ").capitalize()) for label in labels}
    titles |= {field: column.title for field, column in values.items()}
    order = {field: index for index, field in enumerate(titles)}
    transformations = [
        {"id": "merge", "options": {}},
        {"id": "filterFieldsByName", "options": {"include": {"names": list(titles)}}},
        {"id": "organize", "options": {"indexByName": order, "renameByName": titles, "excludeByName": {}}},
    ]
    overrides = [_override(column.title, {"unit": column.unit}) for column in columns]
    overrides += [_override(titles[label], {"links": [_LINKS[label]]}) for label in labels if label in _LINKS]
    custom = {"align": "auto", "cellOptions": {"type": "auto"}, "inspect": False, "filterable": True, "minWidth": 80}
    config = {"defaults": {"custom": custom}, "overrides": overrides}
    sort = [{"displayName": columns[0].title, "desc": not rising}]
    options = {"frameIndex": 0, "showHeader": True, "cellHeight": "sm", "sortBy": sort}
    targets = [{"expr": each.query, "instant": True, "range": False, "format": "table"} for each in columns]
    rest = {"transformations": transformations, "fieldConfig": config, "options": options}
    return _panel("table", title, description, (width, 8), targets, **rest)


def choice(name: str, title: str, series: str, text: str, value: str) -> Json:
    """Only `value` reaches a query. Grafana's escaping differs between versions, so a user's text is only shown."""
    joined = f'label_join({series}, "choice", " ", "{text}", "{value}")'
    return {
        "type": "query",
        "name": name,
        "label": title,
        "datasource": SOURCE,
        "query": f"query_result(group by (choice) ({joined}))",
        "regex": '/choice="(?<text>.* (?<value>[^ "]+))"/',
        "refresh": 2,
        "sort": 7,
    }


def annotation(name: str, colour: str, query: str) -> Json:
    """Titles are HTML and tags are text, so names go in the tags."""
    return {
        "name": name,
        "datasource": SOURCE,
        "enable": True,
        "iconColor": colour,
        "expr": query,
        "step": "1h",  # The query gives the same at every step, and the value is the time.
        "useValueForTime": True,
        "titleFormat": "{{kind}}, {{action}}",
        "textFormat": "meshdog explain {{id}}",
        "tagKeys": "job_name,culprit",
    }


def _laid_out(panels: list[Json]) -> list[Json]:
    placed, x, y, height = [], 0, 0, 0
    for number, panel in enumerate(panels, 1):
        size = panel["gridPos"]
        if x + size["w"] > 24:
            x, y, height = 0, y + height, 0
        placed.append({"id": number, **panel, "gridPos": {"x": x, "y": y, **size}})
        x, height = x + size["w"], max(height, size["h"])
    return placed


def dashboard(name: str, description: str, variables: list[Json], annotations: list[Json], panels: list[Json]) -> Json:
    source = {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"}
    link = {"type": "dashboards", "title": "meshdog", "tags": ["meshdog"], "icon": "dashboard", "tooltip": ""}
    return {
        "uid": f"meshdog-{name}",
        "title": f"meshdog: {name}",
        "description": description,
        "tags": ["meshdog"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "1m",
        "time": {"from": "now-3h", "to": "now"},
        "links": [link | {"asDropdown": False, "includeVars": True, "keepTime": True, "targetBlank": False}],
        "templating": {"list": [source, *variables]},
        "annotations": {"list": annotations},
        "panels": _laid_out(panels),
    }
