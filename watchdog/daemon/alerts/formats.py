"""An alert as each service wants it. Users' text is never read there as markup, a link or a mention."""

import base64
import hmac
import re
from collections.abc import Callable, Iterable

import msgspec

from watchdog.core import fmt
from watchdog.daemon.alerts.alert import Alert, timestamp
from watchdog.daemon.config.alert_targets import Webhook

REFRESH_S = 60  # Of a warning in Alertmanager, which forgets one that is not sent again.
_WARNING_LASTS_S, _VERDICT_LASTS_S = 5 * REFRESH_S, 3600


def _title(alert: Alert) -> str:
    """Free of users' text."""
    if alert.test:
        return f"meshdog test ({alert.severity})"
    if alert.status == "resolved":
        return f"meshdog: the {alert.kind} warning is over"
    doing = {"killed": "ended a job", "observed": "would end a job"}.get(alert.action, "warns")
    return f"meshdog {doing}: {alert.kind} ({alert.severity})"


def _sentence(alert: Alert) -> str:
    return f"Job {alert.job}: {alert.summary}" if alert.job else alert.summary


def _lines(alert: Alert) -> list[str]:
    facts = {
        "User": alert.user if alert.job else "",
        "Scheduler job": alert.scheduler_job,
        "Node": fmt.some(alert.culprit_nodes, 8),
    }
    lines = [_sentence(alert), ", ".join(f"{name}: {value}" for name, value in facts.items() if value)]
    if alert.status == "firing":
        loop = f"Restart loop: {alert.repeats} such incidents since {alert.group}." * (alert.repeats > 1)
        details = f"Details: meshdog explain {alert.id}, on {alert.node}" * (not alert.test)
        lines += [loop, *alert.notes, f"Next: {alert.next_action}", details]
    return [line for line in lines if line]


def _fitted(lines: list[str], escape: Callable[[str], str], limit: int) -> str:
    """The longest line gives way, so that the next action is never what is cut off."""
    while len((text := "\n".join(map(escape, lines))).encode("utf-16-le")) // 2 > limit:
        index = max(range(len(lines)), key=lambda each: len(escape(lines[each]).encode()))
        lines[index] = lines[index][: len(lines[index]) * 3 // 4] + "…"
    return text


def _json(alert: Alert, hook: Webhook, now: float) -> object:
    event = f"incident.{alert.status}"
    return {"type": event, "timestamp": timestamp(alert.resolved or alert.time), "data": alert.fields()}


def _slack(alert: Alert, hook: Webhook, now: float) -> object:
    def escape(text: str) -> str:
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    text = _fitted([_title(alert), *_lines(alert)], escape, 3900)
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def _discord(alert: Alert, hook: Webhook, now: float) -> object:
    def escape(text: str) -> str:
        return re.sub(r"[\\*_~`|<>\[\]#@]|:(?=[/A-Za-z])|^-", r"\\\g<0>", text)

    content = f"**{_title(alert)}**\n{_fitted(_lines(alert), escape, 1900)}"
    return {"content": content, "allowed_mentions": {"parse": []}, "flags": 4}  # 4: no previews of links.


def _teams(alert: Alert, hook: Webhook, now: float) -> object:
    colour = "Good" if alert.resolved else {"critical": "Attention", "warning": "Warning"}.get(alert.severity)
    title = {"type": "TextBlock", "text": _title(alert), "weight": "Bolder", "color": colour or "Default", "wrap": True}
    # A TextBlock would read Markdown. A TextRun reads only {{DATE()}} and {{TIME()}}.
    runs = [{"type": "TextRun", "text": re.sub(r"\{(?=\{(DATE|TIME)\()", "{ ", line)} for line in _lines(alert)]
    body = [title, *({"type": "RichTextBlock", "inlines": [run]} for run in runs)]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": body}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def _pagerduty(alert: Alert, hook: Webhook, now: float) -> object:
    event = {"routing_key": hook.routing_key, "dedup_key": f"meshdog-{alert.group}"}
    if alert.status == "resolved":
        return event | {"event_action": "resolve"}
    payload = {
        "summary": _fitted([f"{_title(alert)}. {_sentence(alert)}"], str, 1024),
        "source": (*alert.culprit_nodes, alert.node)[0],
        "severity": "info" if alert.severity == "silent" else alert.severity,
        "timestamp": timestamp(alert.time),
        "class": alert.kind,
        "custom_details": alert.fields(),
    }
    return event | {"event_action": "trigger", "payload": payload | ({"component": alert.job} if alert.job else {})}


def _alertmanager(alert: Alert, hook: Webhook, now: float) -> object:
    labels = {  # The alert's identity, so nothing that depends on the sender or changes within a loop.
        "alertname": "Meshdog" + ("Test" if alert.test else alert.kind.title().replace("_", "")),
        "severity": alert.severity,
        "kind": alert.kind,
        "incident": alert.group,
        "job_name": alert.job,
        "user": alert.user if alert.job else "",
        "scheduler_job": alert.scheduler_job,
        "node": fmt.some(alert.culprit_nodes, 8) if alert.is_warning or alert.severity == "critical" else "",
    }
    annotations = {
        "summary": _sentence(alert),
        "description": "\n".join([_title(alert), *_lines(alert)]),
        "next_action": alert.next_action,
        "culprit_nodes": ", ".join(alert.culprit_nodes),
        "repeats": str(alert.repeats),
    }
    lasts_s = _WARNING_LASTS_S if alert.is_warning or alert.test else _VERDICT_LASTS_S
    ends = alert.resolved or now + lasts_s
    times = {"startsAt": timestamp(min(alert.time, ends)), "endsAt": timestamp(ends)}
    return [{"labels": {name: value for name, value in labels.items() if value}, "annotations": annotations} | times]


_BODIES = {
    "json": _json,
    "slack": _slack,
    "pagerduty": _pagerduty,
    "alertmanager": _alertmanager,
    "teams": _teams,
    "discord": _discord,
}


def signature(keys: Iterable[bytes], message_id: str, sent: int, body: bytes) -> str:
    """As Standard Webhooks has it."""
    macs = (hmac.digest(key, f"{message_id}.{sent}.".encode() + body, "sha256") for key in keys)
    return " ".join(f"v1,{base64.b64encode(mac).decode()}" for mac in macs)


def render(alert: Alert, hook: Webhook, now: float) -> tuple[bytes, dict[str, str]]:
    """The body and the headers."""
    body = msgspec.json.encode(_BODIES[hook.format](alert if hook.details else alert.without_details(), hook, now))
    headers = {"Content-Type": "application/json", "User-Agent": "meshdog"}
    if hook.format == "json":
        message_id = f"msg_{alert.id}_{alert.event}"
        headers |= {"webhook-id": message_id, "webhook-timestamp": str(int(now))}
        if hook.secret:
            headers["webhook-signature"] = signature(hook.secret, message_id, int(now), body)
    return body, headers | dict(hook.headers)
