"""The error that is shown to whoever asked, as opposed to a fault in meshdog."""


class RequestError(LookupError):
    """A command or an HTTP request cannot be met. The text says why, and what to do."""
