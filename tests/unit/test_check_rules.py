"""The rules that compare ranks' readings, as tables. A history is one word for each reading, with a letter for each
rank: equal letters are equal digests, and "." is a rank without that reading.
"""

import itertools

import msgspec
import pytest
from msgspec.structs import replace

from watchdog.common.check_protocol import MAX_CHECKS, CheckKind, Source
from watchdog.core.checks import findings
from watchdog.core.checks.readings import (
    Hashes,
    HookReading,
    HookReadings,
    NodeReadings,
    Nonfinite,
    RankReadings,
    Reading,
    Series,
)
from watchdog.core.checks.review import Review
from watchdog.core.checks.warnings import CheckWarning, CheckWarnings
from watchdog.core.verdicts import Finding, Kind


def series(history, kind=CheckKind.WEIGHTS, source=Source.DDP, ranks=None, size=None, start=0, **fields):
    """Each of `fields` is a value, or a function of the reading's number and the rank's place."""
    words = history.split()
    ranks = ranks or range(len(words[0]))

    def reading(number, place):
        values = {"step": 10 * (start + number), "losses": 3, "save_calls": start + number}
        values |= {name: value(number, place) if callable(value) else value for name, value in fields.items()}
        return Reading(start + number, ord(words[number][place]), **values)

    def readings(place):
        return tuple(reading(number, place) for number, word in enumerate(words) if word[place] != ".")

    check = f"{kind}{ranks[0]}"
    return [Series(check, kind, rank, size or len(ranks), readings(place), source) for place, rank in enumerate(ranks)]


def review(found=(), nonfinite=()):
    return Review([NodeReadings("node0", tuple(found), tuple(nonfinite))], is_of_whole_job=True)


def warning(kind, found=(), nonfinite=(), world_size=4, parameters=("fc.weight",)):
    seen = review(found, nonfinite)
    return seen.warning(kind, 0, "attempt", world_size, parameters) if kind in seen.new_kinds(()) else None


def named(raised):
    return raised and ([culprit.rank for culprit in raised.finding.culprits], list(raised.finding.suspects))


def by_rank(number, place):
    return place + 1


def later_on_last_rank(number, place):
    return 1 + (number > 0 and place == 3)


OUT_OF_STEP = {"collectives": by_rank, "step": by_rank}


@pytest.mark.parametrize(
    ("history", "expected", "when"),
    [
        ("aaaa bbbb cccc", None, ""),
        ("aaaa bbxb ccyc", ([2], []), "between step 0 and step 10"),
        ("aaaa bbbb bcde", ([], [0, 1, 2, 3]), "between step 10 and step 20"),
        ("aaaa bbxx", ([], [0, 1, 2, 3]), "between step 0 and step 10"),
        ("aaaa bbxy", ([], [0, 1, 2, 3]), "between step 0 and step 10"),
        ("aa bx", ([], [0, 1]), "between step 0 and step 10"),
        ("abcd", ([], [0, 1, 2, 3]), "before the first step"),
        ("aaaa bbbx cdef", ([3], []), "between step 0 and step 10"),  # Where it began, not where it spread.
        ("aaaa b..x cccy", ([3], []), "between step 0 and step 20"),
        ("aaaa bbbx cccc", None, ""),
        ("aaaa bbbx ccc.", ([3], []), "between step 0 and step 10"),  # The others' agreement does not clear it.
        ("aaaa bbbx cccc dyd.", ([1], []), "between step 20 and step 30"),
        ("aaaa bb.. cccx", ([3], []), "between step 0 and step 20"),
        ("a... b... c...", None, ""),
    ],
)
def test_copies_that_differ(history, expected, when):
    raised = warning("diverged", series(history))
    assert named(raised) == expected
    assert raised is None or when in raised.finding.headline


@pytest.mark.parametrize(
    ("history", "options", "is_found"),
    [
        ("aaab cccd", OUT_OF_STEP, False),  # The ranks began to watch at different steps.
        ("aaaa cccd", OUT_OF_STEP, False),  # The same, with a learning rate that starts at 0.
        ("aaaa bbbb cccd", OUT_OF_STEP, True),
        ("aaab cccd", {"collectives": by_rank, "step": None}, False),
        ("aaab cccd", {"collectives": by_rank}, True),  # Their labels are equal.
        ("aaaa cccd", {"collectives": later_on_last_rank}, True),
        ("abcd efgh", {"source": Source.GUESSED}, False),
        ("aaaa bcde", {"source": Source.GUESSED}, False),  # Such as pipeline stages with one seed.
        ("aaaa aaaa bcde", {"source": Source.GUESSED}, False),  # The same, with a learning rate that starts at 0.
        ("aaaa bbbb cdef", {"source": Source.GUESSED}, False),  # The same, with only weight decay at first.
        ("aaaa bbbb cccc ddde", {"source": Source.GUESSED}, True),
        ("aaa. bbb. ccc. def.", {"source": Source.GUESSED}, False),
        ("abcd efgh", {"source": Source.MESH}, False),  # Such as experts.
        ("aaaa bcde", {"source": Source.MESH}, True),
        ("aa.. bb.. cc.. ddee", {"source": Source.GUESSED}, False),
        ("aaab", {"kind": CheckKind.WEIGHTS_AT_BEAT}, True),
        ("aaaa bbbc", {"kind": CheckKind.WEIGHTS_AT_BEAT, "collectives": later_on_last_rank}, False),
        ("aaaa bbbc", {"kind": CheckKind.WEIGHTS_AT_BEAT, "step": later_on_last_rank}, False),
        ("aaaa bbbc", {"kind": CheckKind.FEW_AT_BEAT, "updates": 5}, False),
        ("aaaa bbbc", {"kind": CheckKind.FEW_AT_BEAT, "updates": later_on_last_rank}, True),
        ("aaaa bbbb", {"kind": CheckKind.FEW_AT_BEAT, "updates": later_on_last_rank}, False),
        ("aaaa bbbc", {"kind": "later"}, False),
    ],
)
def test_a_difference_needs_evidence_that_the_readings_are_of_copies_at_one_step(history, options, is_found):
    assert bool(warning("diverged", series(history, **options))) == is_found


@pytest.mark.parametrize(
    ("history", "options", "cause", "fault_of"),
    [
        ("abcd", {"gradient": 1}, "different weights", "code"),
        ("aaaa bcde", {"gradient": by_rank}, "no gradients are being exchanged", "code"),
        ("aaaa bbbc", {"gradient": 1}, "or was not the same on all", "unknown"),
        ("aaaa bbbc", {"gradient": by_rank, "collectives": later_on_last_rank}, "on some ranks only", "code"),
        ("aaaa bbbc", {"gradient": later_on_last_rank}, "or was not the same on all", "unknown"),
        ("abcd efgh", {"collectives": by_rank, "step": lambda number, place: number or None}, "weights", "code"),
        ("aaaa bcde", {}, "no gradients are being exchanged, or an update", "code"),
        ("aaaa bcde", {"gradient": by_rank, "source": Source.DTENSOR}, "not being reduced", "code"),
        ("aaaa bbbc", {"gradient": later_on_last_rank, "source": Source.DTENSOR}, "not the same on all", "unknown"),
    ],
)
def test_the_likely_cause(history, options, cause, fault_of):
    finding = warning("diverged", series(history, **options)).finding
    assert cause in finding.headline.partition("likely cause: ")[2]
    assert (finding.fault_of, bool(finding.advice)) == (fault_of, True)


def test_the_groups_of_a_sharded_model_are_compared_apart_and_reported_together():
    healthy, broken = series("aaa bbb", ranks=(0, 2, 4)), series("ccc ddx", ranks=(1, 3, 5))
    assert warning("diverged", healthy + series("ccc ddd", ranks=(1, 3, 5))) is None
    assert named(warning("diverged", healthy + broken)) == ([5], [])
    assert named(warning("diverged", series("aaa xbb", ranks=(0, 2, 4)) + broken)) == ([0, 5], [])


def test_parameters_are_named_as_text():
    ours, theirs = Hashes(("a", "b\x1b[2J", "c"), "1" * 24), Hashes(("a", "b\x1b[2J", "c"), "1" * 15 + "2" * 9)
    finding = warning("diverged", series("aa bc"), parameters=ours.differing_from(theirs)).finding
    assert finding.headline.startswith("parameter b\\x1b[2J differs")
    assert finding.notes[-1] == "other parameters that differ: c"
    assert warning("diverged", series("aa bc"), parameters=()).finding.headline.startswith("a parameter differs")


@pytest.mark.parametrize(
    ("history", "options", "expected"),
    [
        ("abcd efgh", {}, None),
        ("aaaa", {}, ([], [0, 1, 2, 3])),
        ("abab", {}, ([], [0, 1, 2, 3])),
        ("abcd efge", {}, ([0, 3], [])),
        ("aaaa bcde", {}, None),
        ("aaaa bc..", {}, ([], [0, 1, 2, 3])),
        ("abca", {"size": 16384}, None),  # Some pair of so many is equal by chance.
        ("abca", {"size": 16384, "losses": 5}, ([0, 3], [])),
        ("aaaa", {"size": 16384}, ([], [0, 1, 2, 3])),
        ("aaaa", {"kind": CheckKind.SHARDS, "losses": 0}, ([], [0, 1, 2, 3])),
        ("abcd", {"kind": CheckKind.SHARDS}, None),
    ],
)
def test_losses_and_shards_that_are_equal(history, options, expected):
    assert named(warning("same_data", series(history, **{"kind": CheckKind.LOSSES} | options))) == expected


def losses(*places):
    return [Nonfinite(index, step, rank=rank, save_calls=index - 1) for rank, (index, step) in enumerate(places)]


@pytest.mark.parametrize(
    ("nonfinite", "expected", "when"),
    [
        (losses((8, 7), (8, 7), (7, 6), (8, 7)), ([2], []), "step 6"),
        (losses((8, 7), (8, 7), (8, 7), (8, 7)), ([], [0, 1, 2, 3]), "step 7"),
        (losses((8, None), (7, None)), ([1], []), "loss number 7"),
        (losses((101, 0), (100, 99)), ([1], []), "step 99"),  # Steps start again with each epoch.
        (losses((30, 7), (50, 6), (55, 6)), ([1, 2], []), "step 6"),  # Ranks log several losses in a step.
        ([Nonfinite(2, 1, is_over=True), Nonfinite(9, 8, rank=1)], ([1], []), "step 8"),
        ([Nonfinite(2, 1, is_over=True)], None, ""),
    ],
)
def test_where_a_nan_began(nonfinite, expected, when):
    raised = warning("nonfinite", nonfinite=nonfinite)
    assert named(raised) == expected
    assert raised is None or f"NaN at {when} on" in raised.finding.headline


def test_what_follows_from_a_nan_raises_nothing_else():
    faults = series("aaaa bbbc") + series("aaaa", CheckKind.LOSSES)
    assert review(faults).new_kinds(()) == ["diverged", "same_data"]
    assert review(faults).new_kinds(["diverged"]) == ["same_data"]
    assert review(faults, losses((3, 2))).new_kinds(()) == ["nonfinite"]
    assert review(faults).new_kinds(["nonfinite"]) == []


@pytest.mark.parametrize(
    ("kind", "found", "nonfinite", "has_recovered"),
    [
        ("diverged", series("aaab cccc dddd"), (), True),
        ("diverged", series("aaab cccc"), (), False),
        ("diverged", series("aaab ccc. ddd."), (), False),
        ("diverged", series("aa bb", ranks=(0, 2)) + series("ab cd", ranks=(1, 3), source=Source.GUESSED), (), True),
        ("diverged", series("aa bb", ranks=(0, 2)) + series("aa cd", ranks=(1, 3)), (), False),
        ("diverged", [], (), False),
        ("same_data", series("aaaa abcd efgh", CheckKind.LOSSES), (), True),
        ("same_data", series("aaaa abcd", CheckKind.LOSSES), (), False),
        ("same_data", series("abcd efgh", CheckKind.LOSSES) + series("aaaa", CheckKind.SHARDS), (), False),
        ("same_data", [], (), False),
        ("nonfinite", [], [Nonfinite(2, is_over=True)], True),
        ("nonfinite", [], [Nonfinite(2, is_over=True), Nonfinite(3, rank=1)], False),
        ("nonfinite", [], [], False),
    ],
)
def test_only_positive_evidence_resolves_a_warning(kind, found, nonfinite, has_recovered):
    assert review(found, nonfinite).shows_recovery_from(kind) == has_recovered


def test_saves_are_good_up_to_the_last_sign_of_health():
    assert warning("diverged", series("aaaa bbbb cccx")).good_save_calls == 1
    assert warning("diverged", series("abcd")).good_save_calls == 0
    assert warning("nonfinite", nonfinite=losses((8, 7), (7, 6))).good_save_calls == 6
    assert warning("same_data", series("aaaa", CheckKind.LOSSES)).good_save_calls is None


def test_a_verdict_rides_on_a_kind_that_ends_a_job_in_earlier_releases():
    verdict = findings.as_verdict(warning("diverged", series("aaaa bbbc")).finding)
    assert (verdict.kind, verdict.kind_name, verdict.is_stop) == (Kind.ABORT, "diverged", False)


def test_nodes_settle_on_one_warning_in_any_order():
    finding = Finding(Kind.STEP_SKEW, "", new_kind="diverged")
    first = CheckWarning("b" * 10, finding)
    rival, later = replace(first, id="a" * 10), replace(first, id="c" * 10, serial=1)
    resolved = replace(first, is_resolved=True)
    for warnings, expected in [
        ([first, rival], rival),
        ([rival, resolved], resolved),
        ([first, resolved, later], later),
    ]:
        for order in itertools.permutations(warnings):
            state = CheckWarnings()
            for one in order:
                state.merge([one])
            assert state.latest == {"diverged": expected}
    assert CheckWarnings().merge([replace(first, finding=replace(finding, new_kind="later"))]) == []


def sent(check, index, **fields):
    reading = {"check": check, "kind": "w", "rank": 1, "size": 2, "next_rank": 0, "index": index, "digest": 5}
    return HookReadings([msgspec.convert(reading | fields, HookReading)])


def test_a_daemon_keeps_the_first_and_the_last_readings_of_a_bounded_number_of_checks():
    readings = RankReadings()
    readings.add(sent("c", 0, names=["w"]))
    for index in [*range(20), *range(20)]:  # The hook has reconnected, and sends them again.
        readings.add(sent("c", index, hashes=f"{index:08x}"))
    assert [reading.index for reading in readings.series(1)[0].readings] == [0, 1, 2, *range(12, 20)]
    assert (readings.hashes("c", 19), readings.hashes("c", 5)) == (Hashes(("w",), "00000013"), None)
    assert readings.series(3) == []  # The job's rank is not torch's.
    for number in range(MAX_CHECKS):
        readings.add(sent(str(number), 0))
    assert [one.check for one in readings.series(1)] == [str(number) for number in range(MAX_CHECKS)]
