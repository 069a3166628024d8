"""Build Grafana's JSON for the few types of panel that the dashboards use."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_KEEP = "${datasource:queryparam}&${__url_time_range}"  # Links keep the current data source and time range.
_LINKS = {
    "job_key": {"title": "This job", "url": f"/d/meshdog-job?var-job=${{__value.raw:percentencode}}&{_KEEP}"},
    "instance": {"title": "This node", "url": f"/d/meshdog-node?var-node=${{__value.raw:percentencode}}&{_KEEP}"},
}
_TITLES = {
    "job_name": "Job",
    "job_key": "Key",
    "node_name": "Node",
    "gpu": "GPU",
    "uuid": "UUID",
    "id": "Id",
    "trouble": "Problem",
}
Colours = dict[str, tuple[str, ...]]  # The names of the series that have each colour.
STATE_COLOURS: Colours = {
    "green": ("running",),
    "blue": ("starting", "phase", "paused"),
    "light-blue": ("working",),
    "yellow": ("waiting",),
    "orange": ("idle", "stalled", "observed"),
    "purple": ("held",),
    "red": ("failed", "ending"),
    "gray": ("done", "exited", "ended"),
}
PART_COLOURS: Colours = {
    "green": ("training",),
    "gray": ("startup",),
    "blue": ("saving",),
    "purple": ("phases",),
    "red": ("stalled",),
    "orange": ("restarting",),
    "yellow": ("redone",),
}


@dataclass(frozen=True)
class Column:
    """A table column whose values come from a query."""

    title: str
    query: str
    unit: str = "none"


def _panel(type_: str, title: str, description: str, size: tuple[int, int], targets: list[Json], **rest: Any) -> Json:
    return {
        "type": type_,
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
    """Return a panel that shows one number, in red if it is at least `bad_from`.

    If `name` is given, the panel shows that template of labels, such as "{{state}}", instead of the number.
    """
    steps: list[Json] = [{"color": "text", "value": None}]
    if bad_from is not None:
        steps.append({"color": "red", "value": bad_from})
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
    title: str, description: str, queries: dict[str, str], unit: str, width: int = 12, stack: Colours | None = None
) -> Json:
    """Return a time series panel. `queries` maps each legend to its query.

    With `stack`, the series are stacked, in those colours.
    """
    custom = {"drawStyle": "line", "fillOpacity": 0, "showPoints": "never", "axisSoftMin": 0}
    overrides = []
    if stack:
        custom |= {"fillOpacity": 70, "lineWidth": 0, "lineInterpolation": "stepAfter", "stacking": {"mode": "normal"}}
        for colour, names in stack.items():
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
    # Limit the points, because Prometheus rejects a query that loads over 50 million (one per step and series).
    rest = {"maxDataPoints": 300, "fieldConfig": config, "options": options}
    return _panel("timeseries", title, description, (width, 8), targets, **rest)


def table(
    title: str, description: str, labels: list[str], columns: list[Column], width: int = 12, rising: bool = False
) -> Json:
    """Return a table panel that shows `labels` and then `columns`.

    Rows are joined on the labels that all the columns share, and sorted by the first column (ascending if `rising`).
    """
    values = {
        f"Value #{chr(ord('A') + index)}" if columns[1:] else "Value": column for index, column in enumerate(columns)
    }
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
    targets = [{"expr": column.query, "instant": True, "range": False, "format": "table"} for column in columns]
    rest = {"transformations": transformations, "fieldConfig": config, "options": options}
    return _panel("table", title, description, (width, 8), targets, **rest)


def choice(name: str, title: str, series: str, text: str, value: str) -> Json:
    """Return a drop-down variable that lists the labels `text` and `value` of each of `series`.

    Only `value` is substituted into queries. `text` may be chosen by a user, and Grafana's escaping differs between
    versions, so it is only displayed.
    """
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
    """Return an annotation that marks incidents on the graphs.

    Grafana renders titles as HTML and tags as plain text, so names that users choose go in the tags.
    """
    return {
        "name": name,
        "datasource": SOURCE,
        "enable": True,
        "iconColor": colour,
        "expr": query,
        "step": "1h",  # Few steps are enough: each gives the same result, whose value is the incident's time.
        "useValueForTime": True,
        "titleFormat": "{{kind}}, {{action}}",
        "textFormat": "meshdog explain {{id}}",
        "tagKeys": "job_name,culprit",
    }


def _laid_out(panels: list[Json]) -> list[Json]:
    """Return the panels with ids, placed from left to right on Grafana's grid of 24 columns."""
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
