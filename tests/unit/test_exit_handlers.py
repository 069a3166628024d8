"""How the hook learns of an exception that `torch.multiprocessing.spawn` turns into a plain exit."""

import pytest

from watchdog.hook.exit_handlers import _SysOfSpawn


class EmptyError(Exception):
    """An exception that is false, as one that holds a list of errors may be."""

    def __len__(self):
        return 0


@pytest.mark.parametrize(("raised", "is_crash"), [(ValueError(), True), (EmptyError(), True), (SystemExit(), False)])
def test_an_exit_reports_the_exception_that_is_being_handled(raised, is_crash):
    crashes = []
    try:
        raise raised
    except BaseException:
        with pytest.raises(SystemExit, match="1"):
            _SysOfSpawn(crashes.append).exit(1)
    assert crashes == ([raised] if is_crash else [])
