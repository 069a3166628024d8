"""Errors whose text is meant for the user, as opposed to bugs in meshdog."""


class ConfigError(Exception):
    """A setting cannot be used. The text names the setting and says how to fix it."""


class RequestError(LookupError):
    """A command or an HTTP request cannot be carried out. The text says why, and what to do."""
