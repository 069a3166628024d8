"""meshdog's callback for Lightning. Use it as `Trainer(callbacks=[MeshdogCallback()])`."""

import sys
from typing import Any

import watchdog
from watchdog.hook import calls
from watchdog.integrations.phases import Switch, Timeout, in_phase

# `lightning` and `pytorch_lightning` have unrelated Callback classes, so use the one that the script has imported.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback


class MeshdogCallback(Callback):  # type: ignore[misc]
    """Beats at every batch, and puts evaluation, checkpoints and resuming in phases.

    Args:
        evaluation_timeout: The timeout for each batch of evaluation or prediction.
        checkpoint_timeout: The timeout for saving a checkpoint. This phase is protected, as in `watchdog.phase`.
        resume_timeout: The timeout from resuming to the first step. It is off by default, because a stateful
            loader may reread every batch trained so far, and Lightning calls no hook meanwhile.

    Each is seconds, a duration such as "20m", "off", or None for the job's `busy` timeout.
    """

    def __init__(
        self, evaluation_timeout: Timeout = None, checkpoint_timeout: Timeout = None, resume_timeout: Timeout = "off"
    ) -> None:
        self._resume = Switch(watchdog.phase("resume", resume_timeout))
        self._evaluation = Switch(watchdog.phase("evaluation", evaluation_timeout))
        self._checkpoint = watchdog.phase("checkpoint", checkpoint_timeout, protect=True)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        calls.join((trainer.global_rank, trainer.world_size))
        watchdog.init()
        # No Lightning hook runs after a checkpoint is written, so the call itself is wrapped.
        in_phase(trainer, "save_checkpoint", self._checkpoint)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        vars(trainer).pop("save_checkpoint", None)
        self._resume.off()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Enter the phase here, and not as the checkpoint loads, so that a hang in the strategy's set-up is still ended.
        if trainer.ckpt_path:
            self._resume.on()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        # DeepSpeed and FSDP load the checkpoint only after `on_fit_start`.
        if trainer.state.fn == "fit" and trainer.strategy.restore_checkpoint_after_setup:
            self._resume.on()

    def on_train_batch_start(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        self._resume.off()

    def on_exception(self, trainer: Any, *arguments: Any) -> None:
        self._evaluation.off()
        self._resume.off()

    def _beat(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        watchdog.beat(trainer.global_step)

    def _beat_in_evaluation(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        if not trainer.sanity_checking:  # The sanity check is part of start-up, which the first beat would end.
            watchdog.beat(trainer.global_step)

    def _begin_evaluation(self, *arguments: Any) -> None:
        self._evaluation.on()

    def _end_evaluation(self, *arguments: Any) -> None:
        self._evaluation.off()

    on_train_batch_end = _beat
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _beat_in_evaluation
    on_validation_start = on_test_start = on_predict_start = _begin_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation
