"""meshdog's callback for Lightning. Use it as `Trainer(callbacks=[MeshdogCallback()])`."""

import sys
from collections.abc import Mapping
from typing import Any

import watchdog
from watchdog.hook import calls
from watchdog.integrations import lightning_checkpoints
from watchdog.integrations.checks import CheckCalls
from watchdog.integrations.phases import Switch, Timeout, in_phase
from watchdog.integrations.saves import Interval, SaveCalls

# `lightning` and `pytorch_lightning` have unrelated Callback classes, so use the one that the script has imported.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback


class _SaveBeforeBatch:
    """Stands in for the `advance` method of the epoch's loop, to serve save requests between two batches.

    No hook runs there. At `on_train_batch_start` a stateful loader is already one batch ahead. At `on_train_batch_end`
    the module and later callbacks have not finished the step, and a resumed run would skip a validation that is due.
    """

    def __init__(self, trainer: Any, callback: "MeshdogCallback", saves: SaveCalls) -> None:
        self.has_validated = False  # Since the last batch.
        self.replaced = vars(trainer.fit_loop.epoch_loop).get("advance")  # Another library's stand-in, if any.
        self._trainer, self._callback, self._saves, self._step = trainer, callback, saves, trainer.global_step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        # The step stands still while gradients accumulate. Lightning's tuners run trial steps without the callbacks.
        if trainer.global_step != self._step and self._callback in trainer.callbacks:
            # Resumed at a validation or an epoch's start, Lightning runs the end of the last batch a second time.
            is_mid_epoch = loop.batch_progress.current.completed > 0
            if request := self._saves.after_step(resumes_exactly=is_mid_epoch and not self.has_validated):
                lightning_checkpoints.save(trainer, request)
        self._step, self.has_validated = trainer.global_step, False
        return self.replaced(*args, **kwargs) if self.replaced else type(loop).advance(loop, *args, **kwargs)


class MeshdogCallback(Callback):  # type: ignore[misc]
    """Beats at every batch, saves on request, checks weights and losses, and puts the slow parts in phases.

    Args:
        evaluation_timeout: The timeout for each batch of evaluation or prediction.
        checkpoint_timeout: The timeout for saving a checkpoint. This phase is protected, as in `watchdog.phase`.
        resume_timeout: The timeout from resuming to the first step. It is off by default, because a stateful
            loader may reread every batch trained so far, and Lightning calls no hook meanwhile.
        save_every: Also save when this much time has passed since the last save, as `every` of `watchdog.should_save`.
        save_on_request: Whether to save when meshdog asks. The checkpoint is last-meshdog.ckpt in the folder of
            `ModelCheckpoint`, where `ckpt_path="last"` finds it, or without that callback in `default_root_dir`.
        log_loss: Whether to pass the loss from `training_step` to `watchdog.log_loss`. Turn it off if every rank
            rightly computes the same loss, as from gathered features, which would be reported as `same_data`.

    Each timeout is seconds, a duration such as "20m", "off", or None for the job's `busy` timeout.
    """

    def __init__(
        self,
        evaluation_timeout: Timeout = None,
        checkpoint_timeout: Timeout = None,
        resume_timeout: Timeout = "off",
        save_every: Interval = None,
        save_on_request: bool = True,
        log_loss: bool = True,
    ) -> None:
        self._saves, self._checks = SaveCalls(save_every, save_on_request), CheckCalls(log_loss)
        self._resume = Switch(watchdog.phase("resume", resume_timeout))
        self._evaluation = Switch(watchdog.phase("evaluation", evaluation_timeout))
        self._checkpoint = watchdog.phase("checkpoint", checkpoint_timeout, protect=True)
        self._step = 0  # The trainer's `global_step` during the current batch, which is how its loggers count.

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

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._checks.begin(trainer.model, trainer.world_size)
        self._saves.begin()
        if self._saves.is_on and _stand_in(trainer) is None:
            trainer.fit_loop.epoch_loop.advance = _SaveBeforeBatch(trainer, self, self._saves)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._checks.end(trainer.model)
        self._end_saves(trainer)

    def on_train_batch_start(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        self._resume.off()
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any = None, outputs: Any = None, *arguments: Any, **options: Any
    ) -> None:
        # `on_before_backward` would get the loss only after a gradient scaler has multiplied it.
        self._checks.log_loss(outputs.get("loss") if isinstance(outputs, Mapping) else outputs, self._step)
        watchdog.beat(trainer.global_step)

    def on_exception(self, trainer: Any, *arguments: Any) -> None:
        self._evaluation.off()
        self._resume.off()
        self._checks.end(trainer.model)
        self._end_saves(trainer)

    def _end_saves(self, trainer: Any) -> None:
        if (stand_in := _stand_in(trainer)) is not None:
            del trainer.fit_loop.epoch_loop.advance
            if stand_in.replaced:
                trainer.fit_loop.epoch_loop.advance = stand_in.replaced
            self._saves.end()

    def _beat_in_evaluation(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        if not trainer.sanity_checking:  # The sanity check is part of start-up, which the first beat would end.
            watchdog.beat(trainer.global_step)
        if (stand_in := _stand_in(trainer)) is not None:
            stand_in.has_validated = True

    def _begin_evaluation(self, *arguments: Any) -> None:
        self._evaluation.on()

    def _end_evaluation(self, *arguments: Any) -> None:
        self._evaluation.off()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _beat_in_evaluation
    on_validation_start = on_test_start = on_predict_start = _begin_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation


def _stand_in(trainer: Any) -> _SaveBeforeBatch | None:
    advance = trainer.fit_loop.epoch_loop.advance
    return advance if isinstance(advance, _SaveBeforeBatch) else None
