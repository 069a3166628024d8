"""`Trainer(callbacks=[MeshdogCallback()])` beats at every step, and declares evaluation, checkpoints and a resume."""

from typing import Any

from transformers import TrainerCallback

import watchdog
from watchdog.integrations.phases import Switch, Timeout


class MeshdogCallback(TrainerCallback):  # type: ignore[misc]
    """The timeouts are the phases' budgets, and None is the `busy` timeout. Each batch renews them.

    A resume has no limit by default: on a streamed dataset it reads every batch that was trained, with no event.
    """

    def __init__(
        self, evaluation_timeout: Timeout = None, checkpoint_timeout: Timeout = None, resume_timeout: Timeout = "off"
    ) -> None:
        self._resume = Switch(watchdog.phase("resume", resume_timeout))
        self._evaluation = Switch(watchdog.phase("evaluation", evaluation_timeout))
        self._checkpoint = Switch(watchdog.phase("checkpoint", checkpoint_timeout, protect=True))
        self._training = False

    def on_init_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        watchdog.init()

    def on_train_begin(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        watchdog.init()
        self._training = True
        if state.global_step > 0 and not args.ignore_data_skip:
            self._resume.on()

    def on_step_begin(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        self._resume.off()
        self._declare(evaluation=False, checkpoint=False)  # A later callback may have called either off.

    def on_substep_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        watchdog.beat(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        # No event precedes an evaluation or a save, but by now the trainer has decided on them.
        watchdog.beat(state.global_step)
        self._declare(control.should_evaluate, control.should_save and not control.should_evaluate)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        self._declare(control.should_evaluate, control.should_save and not control.should_evaluate)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        watchdog.beat(state.global_step)
        self._evaluation.on()

    def on_evaluate(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        saves = control.should_save or getattr(args, "save_strategy", None) == "best"
        self._declare(evaluation=False, checkpoint=self._training and saves)

    def on_predict(self, args: Any, state: Any, control: Any, *arguments: Any, **options: Any) -> None:
        self._evaluation.off()

    def on_save(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        self._checkpoint.off()

    def on_train_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        self._training = False
        self._resume.off()
        self._declare(evaluation=False, checkpoint=False)

    def _declare(self, evaluation: bool, checkpoint: bool) -> None:
        for switch, wanted in ((self._evaluation, evaluation), (self._checkpoint, checkpoint)):
            switch.on() if wanted else switch.off()
