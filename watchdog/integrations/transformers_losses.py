"""Gets each rank's own loss from the Transformers trainer, whose events carry only the mean over ranks and steps.

A hook on the model would be pickled with it, and would change what `torch.compile` traces. So the trainer's
`training_step` is replaced while it trains.
"""

import inspect
from typing import Any

from transformers import Trainer

from watchdog.integrations.checks import CheckCalls


class _LoggingStep:
    """Stands in for one trainer's `training_step`. It is not a closure, because trainers may be pickled."""

    def __init__(self, trainer: Any, checks: CheckCalls) -> None:
        self.replaced = vars(trainer).get("training_step")  # Another library's stand-in, if any.
        self._trainer, self._checks, self._state = trainer, checks, trainer.state

    @property
    def __wrapped__(self) -> Any:
        """The method that this replaces. With this name, `inspect.signature` follows it."""
        return self.replaced or type(self._trainer).training_step.__get__(self._trainer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.__wrapped__(*args, **kwargs)
        # No event reports an exception, so this may be left over from an earlier `train()`, which had another state.
        if self._trainer.state is self._state:
            self._checks.log_loss(loss, self._state.global_step + 1)  # The trainer's logs count steps from 1.
        return loss


def calling_trainer(state: Any) -> Any:
    """Return the trainer that is sending an event with this state, or None. No event has it as an argument."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(caller, Trainer) and vars(caller).get("state") is state:
            return caller
    return None


def begin(trainer: Any, checks: CheckCalls) -> None:
    """Log the loss of each batch that this trainer trains on."""
    end(trainer)
    if checks.logs_loss:
        trainer.training_step = _LoggingStep(trainer, checks)


def end(trainer: Any) -> None:
    """Put the trainer's own `training_step` back."""
    if isinstance(stand_in := vars(trainer).get("training_step"), _LoggingStep):
        del trainer.training_step
        if stand_in.replaced:
            trainer.training_step = stand_in.replaced
