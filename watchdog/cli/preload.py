"""Reads the values of `meshdog run --preload`."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from watchdog.cli.client import Failure


def modules_to_preload(values: Iterable[str], command: Sequence[str]) -> list[str]:
    """Return the modules' names, which commas may separate. Raises Failure for one that cannot be preloaded."""
    modules = [name.strip() for value in values for name in value.split(",")]
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")):
            raise Failure(f"--preload: {module!r} is not a module's name; give one such as torch")
        if _is_the_script(module.removesuffix(".py"), command):
            raise Failure(f"--preload: {module} is the script, and would run beside the job; name its libraries")
    return modules


def _is_the_script(module: str, command: Sequence[str]) -> bool:
    for before, word in pairwise(("", *command)):
        if before == "-m":
            return word == module
        if word.endswith(".py"):
            return f"/{word}".endswith(f"/{module.replace('.', '/')}.py")
    return False
