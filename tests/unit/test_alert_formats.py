"""The body that each service receives, and the config of webhooks and commands."""

import json
import re
import time

import pytest
from harness.receivers import ROUTING_KEY, SECRET, TOKEN, toml
from msgspec.structs import replace
from standardwebhooks import Webhook as Verifier
from standardwebhooks import WebhookVerificationError

from watchdog.core.failures import NextStep
from watchdog.core.incident import Incident
from watchdog.core.samples import LastSave
from watchdog.core.verdicts import Culprit
from watchdog.daemon.alerts.alert import alert_of
from watchdog.daemon.alerts.formats import render, signature
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.config.alert_targets import FORMATS, Webhook
from watchdog.daemon.config.settings import load_settings

HOSTILE = "<!channel> <@U1> @everyone *b* _i_ `c` [a](http://x.example) &lt; {{DATE(2017-02-14T06:08:39Z)}}\n# h"
URL = f"https://hooks.example.org/{TOKEN}"
INCIDENT = Incident(
    format=1,
    id="0123456789",
    job=HOSTILE,
    kind="crash",
    action="killed",
    severity="info",
    scheduler_job="424242",
    culprits=(Culprit(3, "gpu07"),),
    headline="rank 3 crashed",
    summary=f"rank 3 crashed: ValueError: private {HOSTILE}",
    notes=("raised in private.py",),
    advice="Read its traceback",
    node="gpu01",
    time=1.7e9,
)


def body(format, incident=INCIDENT, **hook):
    alert = replace(alert_of(incident), user="trainer")
    return json.loads(render(alert, Webhook(url=URL, format=format, routing_key=ROUTING_KEY, **hook), 1.7e9)[0])


def settings(tmp_path, text):
    (tmp_path / "c").write_text(text)
    return load_settings({"config": str(tmp_path / "c")}, {})


@pytest.mark.parametrize("format", FORMATS)
def test_an_alert_names_the_user_the_schedulers_job_the_node_and_the_next_action_however_long_the_rest(format):
    long = "*<😀" * 5000
    many = tuple(Culprit(rank, "gpu07" if not rank else f"node{rank}") for rank in range(16384))
    sent = body(format, replace(INCIDENT, job=long, summary=long, headline=long, notes=(long,) * 50, culprits=many))
    text = json.dumps(sent, ensure_ascii=False)
    assert all(words in text for words in ("trainer", "424242", "gpu07", "Read its traceback"))
    assert len(text.encode()) < 20_000
    limited = {
        "slack": lambda: (sent["text"], 4000),
        "discord": lambda: (sent["content"], 2000),
        "pagerduty": lambda: (sent["payload"]["summary"], 1024),
    }
    if format in limited:
        part, limit = limited[format]()
        assert limit / 2 < len(part.encode("utf-16-le")) // 2 <= limit


@pytest.mark.parametrize("format", FORMATS)
def test_exception_text_and_stacks_can_be_left_out(format):
    assert "private" in json.dumps(body(format))
    assert "private" not in json.dumps(body(format, details=False))


@pytest.mark.parametrize(("other_notes", "details"), [(1, True), (9, True), (1, False)])
def test_the_last_save_is_given_once_even_if_notes_are_cut_short_or_left_out(other_notes, details):
    note = "31 steps since the last save, at step 120, 4m10s ago"
    incident = replace(INCIDENT, notes=(*["a note"] * other_notes, note), last_save=LastSave(120, 250, 31))
    assert body("slack", incident, details=details)["text"].count(note) == 1
    sent = body("json", incident, details=details)["data"]
    assert sent["last_save"] == {"step": 120, "age_s": 250, "steps_since": 31, "bad_saves_since": 0}


@pytest.mark.parametrize("action", ["killed", "observed"])
def test_a_preemptions_title_does_not_say_that_meshdog_ended_the_job(action):
    incident = replace(INCIDENT, kind="preempted", action=action, severity="silent")
    assert body("slack", incident)["text"].startswith("meshdog: a job was preempted (silent)\n")


def test_slack_reads_no_mention_link_or_markup():
    sent = body("slack")
    assert not re.search("[<>]", sent["text"])
    assert "&lt;!channel&gt;" in sent["text"]
    assert "&amp;lt;" in sent["text"]
    assert sent["mrkdwn"] is False


def test_discord_reads_no_mention_link_or_markup():
    sent = body("discord")
    text = sent["content"].partition("\n")[2]
    assert not re.search(r"[*_`<>@#\[\]]|://", re.sub(r"\\.", "", text))
    assert "<!channel> <@U1> @everyone *b* _i_ `c` [a](http://x.example)" in re.sub(r"\\(.)", r"\1", text)
    assert sent["allowed_mentions"] == {"parse": []}


def test_teams_gets_users_text_only_where_it_reads_no_markdown():
    title, *rest = body("teams")["attachments"][0]["content"]["body"]
    assert title["text"] == "meshdog ended a job: crash (info)"
    assert {run["type"] for block in rest for run in block["inlines"]} == {"TextRun"}
    assert "*b*" in json.dumps(rest)
    assert "{{DATE" not in json.dumps(rest)


def test_a_warnings_end_has_the_identity_of_its_beginning_whichever_node_sends_it():
    warning = replace(INCIDENT, kind="stall", action="warned", severity="warning")
    over = replace(warning, resolved=1.7e9 + 5, node="gpu02")
    key = body("pagerduty", warning)["dedup_key"]
    assert body("pagerduty", over) == {"routing_key": ROUTING_KEY, "dedup_key": key, "event_action": "resolve"}
    (firing,), (resolved,) = body("alertmanager", warning), body("alertmanager", over)
    assert firing["labels"] == resolved["labels"]
    assert (firing["endsAt"], resolved["endsAt"]) == ("2023-11-14T22:18:20.000Z", "2023-11-14T22:13:25.000Z")


def test_the_reference_library_accepts_either_secret_and_no_changed_body(tmp_path):
    assert signature([bytes(range(32))], "msg_1", 1700000000, b'{"a":1}') == (
        "v1,AMaOha7DUT/0J0JMycRuYOBSvbx3WtwLd2khXXbaVj4="
    )
    other = "whsec_" + "A" * 32
    (hook,) = settings(tmp_path, toml("webhooks", url=URL, secret=[SECRET, other])).webhooks
    sent, headers = render(alert_of(INCIDENT), hook, time.time())
    for secret in (SECRET, other):
        assert Verifier(secret).verify(sent, headers)["type"] == "incident.firing"
    with pytest.raises(WebhookVerificationError):
        Verifier(SECRET).verify(sent.replace(b"crash", b"abort"), headers)


@pytest.mark.parametrize(
    ("hook", "taken"),
    [
        ({"format": "slack"}, ["critical", "warning", "info"]),
        ({"format": "pagerduty", "routing_key": ROUTING_KEY}, ["critical"]),
        ({"format": "pagerduty", "routing_key": ROUTING_KEY, "kinds": ["hang"]}, ["critical", "warning", "info"]),
        ({"kinds": ["crash"]}, []),
        ({"severities": ["Silent", "info"]}, ["info", "silent"]),
    ],
)
def test_filters_and_their_defaults(tmp_path, hook, taken):
    (target,) = settings(tmp_path, toml("webhooks", url=URL, **hook)).webhooks
    assert [
        severity for severity in ("critical", "warning", "info", "silent") if target.takes("hang", severity)
    ] == taken


@pytest.mark.parametrize(
    ("hook", "taken"),
    [
        ({}, ["save_warning"]),
        ({"kinds": ["save_warning"]}, ["save_warning"]),
        ({"kinds": ["preempted", "crash"]}, ["preempted"]),
        ({"kinds": ["preempted"], "severities": ["critical"]}, []),
        ({"severities": ["silent"]}, ["preempted", "crash"]),
        ({"format": "pagerduty", "routing_key": ROUTING_KEY}, []),
        ({"format": "pagerduty", "routing_key": ROUTING_KEY, "kinds": ["preempted"]}, []),
    ],
)
def test_a_preemption_goes_only_to_targets_that_ask_for_it(tmp_path, hook, taken):
    (target,) = settings(tmp_path, toml("webhooks", url=URL, **hook)).webhooks
    alerts = {"preempted": "silent", "save_warning": "warning", "crash": "silent"}
    assert [kind for kind, severity in alerts.items() if target.takes(kind, severity)] == taken


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (toml("webhooks", url=f"hooks.example.org/{TOKEN}"), "number 1: url: it is not a URL"),
        (toml("webhooks", url=f"file:///{TOKEN}"), "not a URL"),
        (toml("webhooks", url=f"http://host:port/{TOKEN}"), "not a URL"),
        (toml("webhooks", url=f"{URL} x"), "not a URL"),
        (toml("webhooks", format="slack"), "url is missing"),
        (toml("webhooks", url=URL, format=URL), "write one of json, slack"),
        (toml("webhooks", url=URL, fromat="slack"), "did you mean format"),
        (toml("webhooks", url=URL, mode="observe"), "move it above"),
        (toml("webhooks", url=URL, secret=TOKEN), "openssl rand"),
        (toml("webhooks", url=URL, format="slack", secret=SECRET), 'only for format = "json"'),
        (toml("webhooks", format="pagerduty", routing_key=TOKEN), "not 32 characters"),
        (toml("webhooks", format="pagerduty"), "routing_key is missing"),
        (toml("webhooks", url=URL, kinds=["hung"]), "'hung' is not known"),
        (toml("webhooks", url=URL, kinds=[]), "lets nothing through"),
        (toml("webhooks", url=URL) + f'headers = {{A = "{TOKEN}\\r\\nB: c"}}', "one-line"),
        (toml("webhooks", url=URL, name="a") + toml("commands", run=["x"], name="a"), "another is called a"),
        (f'[webhooks]\nurl = "{URL}"', "double brackets"),
        (f'webhooks = ["{URL}"]', "double brackets"),
        (toml("webhook", url=URL), "did you mean webhooks"),
        (toml("commands", run=f"curl {URL}"), "no shell reads it"),
        (toml("commands", run=["x"], timeout="off"), "up to 1h"),
    ],
)
def test_a_wrong_target_is_reported_with_its_fix_and_no_secret(tmp_path, config, message):
    with pytest.raises(ConfigError, match=message) as error:
        settings(tmp_path, config)
    assert TOKEN.lower() not in str(error.value).lower()


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_says_whose_fault_it_is_and_what_happens_next(format):
    incident = replace(INCIDENT, fault_of="network", next_step=NextStep("restart", "it restarts, because it may pass"))
    text = json.dumps(body(format, incident, details=False))
    assert re.search(r'(Fault of: |"fault_of": ")network', text)
    assert "it restarts, because it may pass" in text
