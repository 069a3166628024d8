"""An invalid setting leaves the others in effect. It never turns `observe` into `enforce`, or shortens a timeout."""

import math

import pytest
from msgspec.structs import asdict

from watchdog.core.limits import TIMEOUTS, Limits, variable
from watchdog.daemon.config.settings import Settings, job_settings, load_settings, unknown_variables

EVERY_TIMEOUT = {name: 7200 for name in TIMEOUTS if name != "external"}  # That one follows `stall`.
HOOK = '[[webhooks]]\nurl = "http://127.0.0.1/a"\n'


def load_as_sidecar(folder, config, flags=None, **env):
    (folder / "config").write_text(config)
    warnings = []
    return load_settings({"config": str(folder / "config"), **(flags or {})}, env, warnings.append), warnings


def changed_limits(limits):
    return {name: value for name, value in asdict(limits).items() if value != getattr(Limits(), name)}


def test_a_wrong_key_leaves_the_other_keys_in_effect(tmp_path):
    config = 'mode = "observe"\ncolour = 1\nnvml = "maybe"\nnode = "n"\n[timeouts]\ngrase = 1\nstall = 00:30:00\n'
    settings, warnings = load_as_sidecar(tmp_path, config + HOOK + "detials = false\n" + HOOK + 'name = "good"')
    assert (settings.mode, settings.node, changed_limits(settings.limits)) == ("observe", "n", {"stall": 1800})
    assert ([hook.name for hook in settings.webhooks], len(warnings)) == (["good"], 4)


@pytest.mark.parametrize(
    "config",
    [
        'mode = "obsreve"',
        "mode = false",
        'Mode = "observe"',
        'mdoe = "watch"',
        "observe = true",
        'policy = "observe"',
        '[timeouts]\nmode = "observe"',
        '[meshdog]\nmode = "observe"',
        HOOK + 'mode = "observe"',
        "mode = observe",
    ],
)
def test_a_file_that_may_have_meant_observe_observes(tmp_path, config):
    settings, warnings = load_as_sidecar(tmp_path, config)
    assert settings.mode == "observe"
    assert "Using the mode observe" in warnings[-1]


def test_a_file_that_cannot_be_read_observes_whatever_else_is_set(tmp_path):
    assert load_settings({"config": str(tmp_path / "absent"), "mode": "enforce"}, {}, print).mode == "observe"


def test_a_wrong_value_that_is_overridden_changes_nothing(tmp_path):
    config = 'mode = "?"\n[timeouts]\nstall = "?"'
    settings, _ = load_as_sidecar(tmp_path, config, {"mode": "enforce"}, MESHDOG_TIMEOUT_STALL="7")
    assert (settings.mode, settings.limits.stall) == ("enforce", 7)


@pytest.mark.parametrize("name", ["MODE", "MOD", "Mode", "RUN_MODE", "OBSERVE", "DISABLED"])
def test_a_variable_that_may_have_meant_observe_observes(tmp_path, name):
    env = {f"MESHDOG_{name}": "yes"}
    _, observe, (warning,) = job_settings(Settings(), env)
    assert observe
    assert "Using the mode observe" in warning
    settings, warnings = load_as_sidecar(tmp_path, 'mode = "enforce"', **env)
    assert (settings.mode, warnings) == ("observe", [warning])


def test_a_daemon_observes_too_if_its_own_variable_is_misspelt():
    env = {"MESHDOG_MOD": "observe"}
    assert load_settings({"config": "/dev/null"}, env).mode == "observe"
    assert "did you mean MESHDOG_MODE? Using the mode observe" in unknown_variables(env)[0]


@pytest.mark.parametrize("name", ["NODES", "COLOUR", "SOCKETS", "COLECT_TIMEOUT", "RETRY_COUNT", "STATE", "KEYFILE"])
def test_other_unknown_variables_only_get_a_warning(name):
    limits, observe, warnings = job_settings(Settings(), {f"MESHDOG_{name}": "9999"})
    assert (changed_limits(limits), observe, len(warnings)) == ({}, False, 1)


@pytest.mark.parametrize("value", ["2 huors", "0", "-1", "30:00"])
@pytest.mark.parametrize("name", TIMEOUTS)
def test_an_unreadable_timeout_is_off_but_sigkill_still_comes(tmp_path, name, value):
    if (name, value) == ("grace", "0"):
        value = "never"
    expected, sentence = (3600, "Using at least 1h") if name == "grace" else (math.inf, f"Treating {name} as off")
    limits, observe, (warning,) = job_settings(Settings(), {variable(name): value})
    assert (changed_limits(limits), observe) == ({name: expected}, False)
    assert sentence in warning
    assert load_as_sidecar(tmp_path, f'[timeouts]\n{name} = "{value}"')[0].limits == limits


def test_an_unreadable_step_skew_is_off():
    daemon = Settings(limits=Limits(max_step_skew=5))
    assert job_settings(daemon, {"MESHDOG_MAX_STEP_SKEW": "1k"})[0].max_step_skew == math.inf
    assert job_settings(daemon, {"MESHDOG_STEP_SKEW": "50"})[0].max_step_skew == 50


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("TIMEOUT_STAL", "2h", {"stall": 7200}),
        ("TIMEOUT_STAL", "1", {}),
        ("TIMEOUT_STAL", "long", {"stall": math.inf}),
        ("STALL_TIMEOUT", "2h", {"stall": 7200}),
        ("TIMEOUTS_STALL", "2h", {"stall": 7200}),
        ("TIMOUT_BUSY", "off", {"busy": math.inf}),
        ("STARTUP", "2h", {"startup": 7200}),
        ("TIMEOUT_NODELOST", "2h", {"node_lost": 7200}),
        ("TIMEOUT_GRASE", "2h", {"grace": 7200}),
        ("TIMEOUT_HANG", "2h", EVERY_TIMEOUT),
        ("TIMEOUT", "2h", EVERY_TIMEOUT),
    ],
)
def test_a_misspelt_timeout_leaves_the_job_at_least_what_was_written(tmp_path, name, value, expected):
    limits, observe, warnings = job_settings(Settings(), {f"MESHDOG_{name}": value})
    assert (changed_limits(limits), observe, len(warnings)) == (expected, False, 1)
    assert load_as_sidecar(tmp_path, "", **{f"MESHDOG_{name}": value})[0].limits == limits


@pytest.mark.parametrize(
    "config",
    ['stall = "2h"', '[timeout]\nstall = "2h"', '[timeouts]\nStall = "2h"\nstall = 1', HOOK + 'stall = "2h"'],
)
def test_a_timeout_in_the_wrong_place_of_a_file_still_counts(tmp_path, config):
    assert changed_limits(load_as_sidecar(tmp_path, config)[0].limits) == {"stall": 7200}


@pytest.mark.parametrize(("written", "external_s"), [("1m", 600), ("1h", 3600)])
def test_a_misspelt_external_never_shortens_the_default_that_follows_stall(written, external_s):
    assert job_settings(Settings(), {"MESHDOG_TIMEOUT_EXTRENAL": written})[0].external_s == external_s
