"""`Trainer(callbacks=[MeshdogCallback()])` beats at every batch, and declares evaluation, checkpoints and a resume."""

import sys
from typing import Any

import watchdog
from watchdog.hook import calls
from watchdog.integrations.phases import Switch, Timeout, in_phase

# The two distributions have unrelated classes, so take the one that the script uses.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    try:
        from lightning.pytorch import Callback
    except ImportError:
        from pytorch_lightning import Callback


class MeshdogCallback(Callback):  # type: ignore[misc]
    """The timeouts are the phases' budgets, and None is the `busy` timeout. Each batch renews them.

    A resume has no limit by default: a stateful loader may read every batch that was trained, with no hook.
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
        # No hook runs after a checkpoint is written, so the call itself is wrapped.
        in_phase(trainer, "save_checkpoint", self._checkpoint)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        vars(trainer).pop("save_checkpoint", None)
        self._resume.off()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Not as the checkpoint is loaded: the strategy is set up in between, and a hang there must still be ended.
        if trainer.ckpt_path:
            self._resume.on()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        # DeepSpeed and FSDP load it only after `on_fit_start`.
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
        if not trainer.sanity_checking:  # That is still start-up.
            watchdog.beat(trainer.global_step)

    def _begin_evaluation(self, *arguments: Any) -> None:
        self._evaluation.on()

    def _end_evaluation(self, *arguments: Any) -> None:
        self._evaluation.off()

    on_train_batch_end = _beat
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _beat_in_evaluation
    on_validation_start = on_test_start = on_predict_start = _begin_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation
