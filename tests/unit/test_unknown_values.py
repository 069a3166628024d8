"""An unknown value of an enum or a Literal, from a later release, is replaced, and the rest of the message is kept."""

import json
import random
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from watchdog.core.mesh import packets, wire
from watchdog.core.mesh.attempts import Assignment
from watchdog.core.mesh.gossip import JobGossip
from watchdog.core.mesh.job_state import JobState
from watchdog.core.samples import Activity
from watchdog.core.startup.launcher_table import CheckInReply
from watchdog.core.states import Action
from watchdog.core.verdicts import AttemptId, Cause, Finding, Kind, Verdict
from watchdog.core.view import NodeReport
from watchdog.daemon.actions.ending import EvidenceBundle
from watchdog.daemon.config.alert_targets import Webhook
from watchdog.daemon.incidents import incident_files

KEYS = [b"k" * 32]
MEMBER = wire.Member("a" * 16, 3, "node", ((0, 7),), True)


def read(document, kind, context=b"answer"):
    return packets.unseal(packets.seal(document, KEYS, context), kind, KEYS, context)


def datagram(**finding):
    verdict = Verdict(AttemptId(1, "b" * 10), MEMBER.id, Finding(Kind.CRASH, "it was told to stop"))
    document = msgspec.msgpack.decode(
        msgspec.msgpack.encode(wire.Gossip("job", MEMBER, "to", 9, 1.5, verdict.attempt, verdict=verdict))
    )
    document[wire.Gossip.__struct_fields__.index("verdict")]["finding"] |= finding
    return document


@pytest.mark.parametrize("finding", [{"kind": "melted"}, {"kind": "hang", "new_kind": "melted"}])
def test_a_verdict_of_an_unknown_kind_keeps_its_name_and_is_passed_on_as_a_known_one(finding):
    message = read(datagram(**finding), wire.Gossip, b"")
    incident = incident_files.incident_of("b" * 10, message.verdict.finding, Action.KILLED, "here", 0)
    assert (incident.kind, incident.headline) == ("melted", "it was told to stop")
    assert Webhook(url="").takes(incident.kind, incident.severity)
    assert not Webhook(url="", kinds=("abort", "hang")).takes(incident.kind, incident.severity)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=wire.Gossip) == message


def test_a_node_accepts_a_verdict_of_an_unknown_kind():
    node = JobGossip("job", JobState(16, "here", random.Random(0)), 0)
    node.state.attempts.assign(Assignment(8, -1), 0)
    document = datagram(kind="melted")
    attempt = list(msgspec.structs.astuple(node.state.attempts.current.id))
    document[2], document[5] = node.state.member_id, attempt
    document[wire.Gossip.__struct_fields__.index("verdict")]["attempt"] = attempt
    node.receive(read(document, wire.Gossip, b""), ("127.0.0.1", 1), 0)
    assert node.state.attempts.current.verdict.finding.kind_name == "melted"


@pytest.mark.parametrize(("number", "cause"), [(15, Cause.REQUEST), (99, Cause.COMMUNICATION), (0, Cause.OPERATOR)])
def test_an_unknown_cause_keeps_its_place_in_the_order(number, cause):
    assert read(datagram(cause=number), wire.Gossip, b"").verdict.finding.cause is cause


def test_an_unknown_member_state_or_activity_gets_the_harmless_default():
    document, fields = datagram(), wire.Gossip.__struct_fields__
    document[1] = [MEMBER.id, 3, "node", [], True, False, ["", 0], 9]
    document[fields.index("status")] = [9]
    message = read(document, wire.Gossip, b"")
    assert (message.sender.state, message.status.activity) == (wire.MemberState.ALIVE, Activity.BUSY)


def test_a_roll_call_with_an_unknown_purpose_disturbs_no_rank():
    request = {"type": "RollCall", "to": "", "sender": "", "nonce": "", "purpose": "dissect"}
    assert read(request, wire.AnyRequest).purpose is wire.Purpose.STATUS


def test_a_node_report_with_unknown_values_keeps_its_other_fields():
    fault = {"part": "fan", "severity": "loud", "text": "it rattles"}
    gpu = {"index": 0, "readings": {"power_watts": {"state": "guessed", "value": 1.0}}}
    hardware = {"concerns": [fault], "gpus": [gpu], "collectors": [{"name": "nvml", "state": "asleep"}]}
    report = read({"node": "n", "ranks": [], "limits": {}, "hardware": hardware}, NodeReport | None)
    assert (report.hardware.faults[0].text, report.hardware.gpus[0].value("power_watts")) == ("it rattles", None)


def test_stored_evidence_with_an_unknown_value_keeps_its_other_fields(tmp_path):
    stored = json.loads(next((Path(__file__).parents[1] / "data/format-1/incidents").iterdir()).read_text())
    stored["evidence"] = {"exceptions": [{"ranks": "0", "uncaught": True, "error": {"type": "E", "origin": "moon"}}]}
    (tmp_path / f"{stored['id']}.json").write_text(json.dumps(stored))
    assert incident_files.read_one(str(tmp_path), stored["id"]).evidence.exceptions[0].error.type == "E"


def test_a_value_of_the_wrong_type_is_still_refused():
    with pytest.raises(wire.Refused, match="malformed"):
        read(datagram(kind=7), wire.Gossip, b"")


def types_in(kind):
    yield kind
    for name in getattr(kind, "__struct_fields__", ()):
        for inner in value if isinstance(value := getattr(kind, name), tuple) else [value]:
            if isinstance(inner, (inspect.Type, inspect.Field)):
                yield from types_in(inner)


def test_every_enum_and_literal_that_is_sent_has_a_stand_in():
    from watchdog.core.unknown_values import STAND_INS, choices_of

    sent = inspect.type_info(
        tuple[wire.Gossip, wire.AnyRequest, NodeReport, EvidenceBundle, CheckInReply, incident_files.Incident]
    )
    structs = [kind for kind in types_in(sent) if isinstance(kind, inspect.StructType)]
    fields = {(struct.cls.__name__, field.name): field for struct in structs for field in struct.fields}
    needed = {place for place, field in fields.items() if choices_of(field.type) and field.default is msgspec.NODEFAULT}
    assert needed == STAND_INS.keys()
    assert all(value in choices_of(fields[place].type) for place, value in STAND_INS.items())
    in_collections = (getattr(kind, name, None) for kind in types_in(sent) for name in ("item_type", "value_type"))
    assert not any(map(choices_of, in_collections)), "only a field of its own can have one"
