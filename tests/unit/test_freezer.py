"""Reading whether a cgroup is frozen, in each layout of /sys/fs/cgroup."""

import pytest

from collectors.freezer import is_frozen

CASES = {
    "v1, frozen": ("7:freezer:/job", "freezer/job/freezer.state", "FROZEN\n", True),
    "v1, freezing": ("7:freezer:/job", "freezer/job/freezer.state", "FREEZING\n", True),
    "v1, thawed": ("7:freezer:/job", "freezer/job/freezer.state", "THAWED\n", False),
    "v1, mounted with another": ("7:cpu,freezer:/job", "cpu,freezer/job/freezer.state", "FROZEN\n", True),
    "v2, frozen": ("0::/job", "job/cgroup.events", "populated 1\nfrozen 1\n", True),
    "v2, freezing": ("0::/job", "job/cgroup.freeze", "1\n", True),
    "v2, thawed": ("0::/job", "job/cgroup.events", "populated 1\nfrozen 0\n", False),
    "v2 beside v1": ("3:cpu:/\n0::/a:b", "unified/a:b/cgroup.events", "frozen 1\n", True),
    "another group is frozen": ("0::/job", "other/cgroup.events", "frozen 1\n", False),
    "outside our namespace": ("0::/../cgroup/job", "job/cgroup.events", "frozen 1\n", False),
}


@pytest.mark.parametrize(("membership", "path", "text", "expected"), CASES.values(), ids=CASES)
def test_is_frozen(tmp_path, membership, path, text, expected):
    for file, contents in {"proc/7/cgroup": membership + "\n", f"cgroup/{path}": text}.items():
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text(contents)
    assert is_frozen(7, str(tmp_path / "proc"), str(tmp_path / "cgroup")) == expected
