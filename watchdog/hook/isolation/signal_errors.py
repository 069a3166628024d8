"""Tells the hook's own errors, which it hides, from an exception that one of the program's signal handlers raised."""

from types import TracebackType


class suppress_own_errors:
    """Like `contextlib.suppress(Exception)`, for code that runs on the program's thread at any beat."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        return isinstance(error, Exception) and not passes_through_a_handler(trace)


def passes_through_a_handler(trace: TracebackType | None) -> bool:
    """Return whether a function in the traceback was called with its caller's frame, as a signal handler is."""
    while trace is not None and (inner := trace.tb_next) is not None:
        for value in inner.tb_frame.f_locals.values():
            if any(argument is trace.tb_frame for argument in (value if type(value) is tuple else (value,))):
                return True
        trace = inner
    return False
