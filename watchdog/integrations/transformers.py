"""meshdog's callback for Hugging Face Transformers. Use it as `Trainer(callbacks=[MeshdogCallback()])`."""

from typing import Any

from transformers import TrainerCallback

import watchdog
from watchdog.integrations.phases import Switch, Timeout


class MeshdogCallback(TrainerCallback):  # type: ignore[misc]
    """Beats at every step, and puts evaluation, checkpoints and resuming in phases.

    Args:
        evaluation_timeout: The timeout for each batch of evaluation or prediction.
        checkpoint_timeout: The timeout for saving a checkpoint. This phase is protected, as in `watchdog.phase`.
        resume_timeout: The timeout from resuming to the first step. It is off by default, because on a streamed
            dataset the trainer rereads every batch trained so far, and sends no event meanwhile.

    Each is seconds, a duration such as "20m", "off", or None for the job's `busy` timeout.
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
        self._set_phases(evaluation=False, checkpoint=False)  # A later callback may have cancelled them.

    def on_substep_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        watchdog.beat(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        # No event precedes an evaluation or a save, but by now the trainer has decided on them.
        watchdog.beat(state.global_step)
        self._set_phases(control.should_evaluate, control.should_save and not control.should_evaluate)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        self._set_phases(control.should_evaluate, control.should_save and not control.should_evaluate)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        watchdog.beat(state.global_step)
        self._evaluation.on()

    def on_evaluate(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        saves = control.should_save or getattr(args, "save_strategy", None) == "best"
        self._set_phases(evaluation=False, checkpoint=self._training and saves)

    def on_predict(self, args: Any, state: Any, control: Any, *arguments: Any, **options: Any) -> None:
        self._evaluation.off()

    def on_save(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        self._checkpoint.off()

    def on_train_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        self._training = False
        self._resume.off()
        self._set_phases(evaluation=False, checkpoint=False)

    def _set_phases(self, evaluation: bool, checkpoint: bool) -> None:
        for switch, wanted in ((self._evaluation, evaluation), (self._checkpoint, checkpoint)):
            switch.on() if wanted else switch.off()
