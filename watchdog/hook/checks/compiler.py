"""Keeps the checks out of `torch.compile`."""

from collections.abc import Callable
from typing import Any


class Compiler:
    """torch's functions are looked up once, because these calls come in every step, with cold caches."""

    def __init__(self, torch: Any) -> None:
        compiler = getattr(torch, "compiler", None)
        self.is_compiling: Callable[[], bool] = getattr(compiler, "is_dynamo_compiling", bool)  # Since torch 2.3.
        self._set_callback = torch._C._dynamo.eval_frame.set_eval_frame

    def call_uncompiled(self, call: Callable[..., None], *arguments: object) -> None:
        """Call a function, and keep the compiler from compiling anything that it calls.

        Where the compiler gives up on a function, such as an optimizer's step, it still compiles its callees.
        This does what `torch.compiler.disable` does, but without importing the compiler.
        """
        callback = self._set_callback(None)
        try:
            call(*arguments)
        finally:
            self._set_callback(callback)
