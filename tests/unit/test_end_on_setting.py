"""`end_on` as people type it. A mistake in it never ends a job."""

import pytest

from watchdog.core.limits import Limits
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.config.settings import Settings, end_on, job_settings, load_settings

STRICT = Settings(end_on=("same_data",))
BOTH = ("diverged", "nonfinite")
FALLBACK = "Treating end_on as off, so no warning ends the job."


def load(folder, text, on_error=None, **env):
    (folder / "config").write_text(text)
    return load_settings({"config": str(folder / "config")}, env, on_error)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("diverged,nonfinite", BOTH),
        (" Diverged, NONFINITE, diverged, ", BOTH),
        ("diverged nonfinite", BOTH),
        ("diverged;non-finite", BOTH),
        ("diverged|non_finite", BOTH),
        ('["diverged", "nonfinite"]', BOTH),
        ("'diverged,nonfinite'", BOTH),
        ("same-data", ("same_data",)),
        ("", STRICT.end_on),
        ("off", ()),
        ("None", ()),
        ("[]", ()),
    ],
)
def test_a_jobs_variable_replaces_the_daemons_setting(typed, expected):
    env = {"MESHDOG_END_ON": typed}
    assert (end_on(STRICT, env), job_settings(STRICT, env)) == (expected, (Limits(), False, []))


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *(("MESHDOG_END_ON", typed) for typed in ("nan", "diverged,nan", "off,diverged", "1", "all", "hang", "\x1b")),
        *((name, "off") for name in ("MESHDOG_ENDON", "MESHDOG_ENDS_ON", "MESHDOG_END_ON_NAN", "MESHDOG_END_OM")),
    ],
)
def test_a_mistake_in_a_jobs_variable_empties_end_on_and_changes_nothing_else(name, typed):
    limits, observe, [warning] = job_settings(STRICT, {name: typed})
    assert (end_on(STRICT, {name: typed}), limits, observe) == ((), Limits(), False)
    assert ("write any of diverged, same_data, nonfinite" if name == "MESHDOG_END_ON" else "MESHDOG_END_ON?") in warning
    assert warning.endswith(FALLBACK)
    assert warning.isprintable()


@pytest.mark.parametrize("name", ["MESHDOG_ENDPOINT", "MESHDOG_BACKEND_ONLY", "MESHDOG_TIMEOUT_STAL"])
def test_another_unknown_variable_leaves_end_on_alone(name):
    assert end_on(STRICT, {name: "1"}) == STRICT.end_on


@pytest.mark.parametrize(
    ("value", "expected"),
    [('["diverged", "nonfinite"]', BOTH), ('"diverged, nonfinite"', BOTH), ("[]", ()), ("false", ()), ('"off"', ())],
)
def test_the_file_takes_a_list_or_a_text(tmp_path, value, expected):
    assert load(tmp_path, f"end_on = {value}").end_on == expected


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("end_on = true", "write any of"),
        ('end_on = ["diverged", 3]', "write any of"),
        ("end_on = {diverged = false}", "write any of"),
        ('end_on = "diverged"\nend-on = "off"', "did you mean end_on?"),
        ('[timeouts]\nend_on = ["diverged"]', "did you mean end_on, above [timeouts]?"),
        ('[[webhooks]]\nurl = "http://127.0.0.1/a"\nend_on = ["diverged"]', "end_on"),
    ],
)
def test_a_mistake_in_the_file_stops_a_daemon_and_empties_a_sidecars_end_on(tmp_path, text, fix):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, text)
    assert fix in str(raised.value)
    warnings = []
    settings = load(tmp_path, text, warnings.append)
    assert (settings.end_on, settings.limits, settings.mode) == ((), Limits(), "enforce")
    assert warnings[-1].endswith(FALLBACK)


def test_a_sidecars_invalid_variable_does_not_leave_the_files_value_in_effect(tmp_path):
    assert load(tmp_path, 'end_on = "diverged"', print, MESHDOG_END_ON="of").end_on == ()
