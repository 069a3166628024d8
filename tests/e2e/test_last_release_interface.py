"""Today's code still has the last release's commands, settings, calls and message types.

Both versions are inspected, so there is no list to keep up to date. Today's may have more than the release.
"""

import os
import re
from collections import Counter

import pytest
from harness.last_release import ROOT, describe, last_release, lost_values

from watchdog.daemon.config.settings import load_settings

# These strings name things in the release. Change them only when RELEASE_COMMIT changes, not when today's are renamed.
RELEASE_LOADER = "watchdog.daemon.config:load_settings"
RELEASE_VARIABLES = "watchdog.daemon.config:_VARIABLES"
RELEASE_SETTINGS = ["watchdog.daemon.config:_SETTINGS"]
RELEASE_SETTINGS += ["watchdog.daemon.alerts.targets:_WEBHOOK", "watchdog.daemon.alerts.targets:_COMMAND"]
RELEASE_MESSAGES = [
    *("Gossip", "AnyRequest"),  # Datagrams, and requests over TCP.
    *("NodeReport", "Dossier", "Card", "Facts", "Target", "Mustered"),  # Replies to those requests.
    "AnyLine",  # Lines on the Unix socket.
    *("Incident", "Contents"),  # Stored incidents and queued alerts.
]
# Each variable gets the first of these values that the release accepts and that changes a setting.
TRIAL_VALUES = ["127.0.0.1:7", "observe", "on", "7", "off"]


@pytest.fixture
def release(tmp_path_factory):
    return last_release(tmp_path_factory)


def test_every_command_and_flag_is_still_there(release):
    released = describe(release.folder, "commands")
    assert "--key-file" in released["daemon"]["options"]
    assert list(lost_values(released, describe(ROOT, "commands"))) == []


def test_every_public_call_takes_the_same_arguments(release):
    docs = "".join(path.read_text() for path in release.folder.rglob("*.md"))
    modules = ["watchdog", *sorted(set(re.findall(r"watchdog\.integrations\.\w+", docs)))]
    released, current = (describe(tree, "calls", modules=modules) for tree in (release.folder, ROOT))
    assert {"watchdog.beat", "watchdog.integrations.lightning.MeshdogCallback"} <= released.keys()
    assert "watchdog.integrations.transformers.MeshdogCallback.on_save" in released
    assert list(lost_values(released, current)) == []
    for call, parameters in released.items():
        added = current[call].keys() - parameters.keys()
        assert all("default" in current[call][name] for name in added), f"{call} has a new required argument"


def load_in_release(release, environments):
    return describe(release.folder, "settings", loader=RELEASE_LOADER, environments=environments)


def assert_same_settings(release, environments):
    """Assert that today's code loads, from each environment, every value that the release does."""
    loader = f"{load_settings.__module__}:{load_settings.__name__}"
    current = describe(ROOT, "settings", loader=loader, environments=environments)
    for environment, before, now in zip(environments, load_in_release(release, environments), current, strict=True):
        assert (before.get("error"), now.get("error")) == (None, None), environment
        lost = list(Counter(before["values"]) - Counter(now["values"]))
        assert not lost, f"with {environment}, no setting has these values any more: {lost}"


def test_every_variable_is_still_read(release):
    names, no_file = describe(release.folder, "keys_of", table=RELEASE_VARIABLES), {"MESHDOG_CONFIG": os.devnull}
    trials = [(name, value) for name in names for value in TRIAL_VALUES]
    defaults, *results = load_in_release(release, [no_file, *(no_file | {name: value} for name, value in trials)])
    chosen = {}
    for (name, value), result in zip(trials, results, strict=True):
        if "values" in result and result != defaults:
            chosen.setdefault(name, value)
    assert list(chosen) == names
    assert_same_settings(release, [no_file | {name: value} for name, value in chosen.items()])
    others = set(describe(release.folder, "variables")) - set(names)
    assert "MESHDOG_DISABLE" in others
    assert others - set(describe(ROOT, "variables")) == set()


def test_the_releases_example_config_gives_the_same_settings(release, tmp_path):
    shipped, uncommented = release.folder / "systemd/meshdog.toml", tmp_path / "meshdog.toml"
    uncommented.write_text(re.sub(r"(?m)^#(?!#)", "", shipped.read_text()))
    names = {name for table in RELEASE_SETTINGS for name in describe(release.folder, "keys_of", table=table)}
    in_example = set(re.findall(r"(?m)^(\w+) = ", uncommented.read_text()))
    assert {name.removeprefix("timeouts.") for name in names} <= in_example
    assert_same_settings(release, [{"MESHDOG_CONFIG": str(path)} for path in (shipped, uncommented)])


def decoding_problems(sent, read, path):
    """Return the reasons why a value of the shape `sent` may not be decoded whole as the shape `read`."""
    if sent["type"] == "union":
        return [problem for member in sent["members"] for problem in decoding_problems(member, read, path)]
    if read["type"] == "union":
        return closest_match(sent, read["members"], path)
    if sent["type"] != read["type"]:
        return [f"{path} was {sent['type']}, and is now {read['type']}"]
    if "fields" in sent:
        return list(struct_problems(sent, read, path))
    if sent["type"] == "choice":
        problems = [f"{path} has lost the value {value!r}" for value in sent["values"] if value not in read["values"]]
        moved = (name for name, value in sent["names"].items() if read["names"].get(name, value) != value)
        return problems + [f"{path}: {name} has another value" for name in moved]
    problems = []
    for name, bound in read["bounds"].items():
        before, loosest = sent["bounds"][name], min if name in ("ge", "gt", "min_length") else max
        if bound is not None and (before is None or loosest(before, bound) != bound):
            problems.append(f"{path}: {name} was {before}, and is now {bound}")
    for sent_item, read_item in zip(sent["items"], read["items"], strict=True):
        problems += decoding_problems(sent_item, read_item, f"{path}[]")
    return problems


def struct_problems(sent, read, path):
    if sent["tag"] != read["tag"]:
        yield f"{path}: the tag {sent['tag']} is gone"
    positions = {field["key"]: position for position, field in enumerate(read["fields"])}
    unmatched = dict(enumerate(read["fields"]))
    for position, field in enumerate(sent["fields"]):
        where = f"{path}.{field['key']}"
        if sent["type"] == "struct":
            position = positions.get(field["key"])
        elif positions.get(field["key"], position) != position:  # An array's field may be renamed, but not moved.
            yield f"{where} has moved"
        if (match := unmatched.pop(position, None)) is None:
            yield f"{where} is gone"
            continue
        # A sender may omit a field that has its default, so both sides need the same default.
        if (field["required"], field["default"]) != (match["required"], match["default"]):
            yield f"{where} has another default"
        yield from decoding_problems(field["shape"], match["shape"], where)
    yield from (f"{path}.{field['key']} is new and required" for field in unmatched.values() if field["required"])


def closest_match(sent, candidates, path):
    """Return the problems with the candidate that is most like `sent`: an empty list if one can decode it."""

    def keys(shape):
        return {field["key"] for field in shape.get("fields", ())}

    def distance(candidate):
        problems = decoding_problems(sent, candidate, path)
        return bool(problems), candidate["type"] != sent["type"], -len(keys(sent) & keys(candidate)), len(problems)

    return decoding_problems(sent, min(candidates, key=distance), path)


def test_every_message_and_stored_file_of_the_release_is_decoded_whole(release):
    """Types are matched by their shape, so today's classes may have any name and be in any module."""
    released, current = (describe(tree, "message_types") for tree in (release.folder, ROOT))
    problems = []
    for name in RELEASE_MESSAGES:
        shape = next(shape for place, shape in released.items() if place.endswith(f":{name}"))
        problems += closest_match(shape, current.values(), name)
    assert not problems, "\n".join(problems)
