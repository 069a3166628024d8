"""meshdog writes nothing to a sys.stdout or sys.stderr that the program has replaced or closed."""

import contextlib
import io
import sys

from _training import train

with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
    train()
print(repr(out.getvalue()), repr(err.getvalue()))
sys.stdout.close()
sys.stderr.close()
train()
