"""Which commands may have a standby."""

import pytest

from watchdog.sidecar.standby import is_run_directly


@pytest.mark.parametrize(
    ("command", "python", "expected"),
    [
        ("python -u train.py", "python -u train.py", True),
        ("torchrun train.py", "/venv/python BIN/torchrun train.py", True),
        ("BIN/torchrun", "python3 BIN/torchrun", True),
        ("torchrun train.py", "python -m torch.distributed.run train.py", False),  # A wrapper of that name.
        ("python train.py", "/versions/3.11/python train.py", False),  # A shim, which is a shell script.
        ("env A=1 python train.py", "python train.py", False),
        ("BIN/torchrun", "python train.py", False),
        ("python train.py", "", False),
    ],
)
def test_only_a_python_that_is_the_command_itself(tmp_path, monkeypatch, command, python, expected):
    (tmp_path / "torchrun").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    report = "".join(f"{word}\0" for word in python.replace("BIN", str(tmp_path)).split()).encode()
    assert is_run_directly(command.replace("BIN", str(tmp_path)).split(), report) == expected
