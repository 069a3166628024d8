"""Checks of the Transformers callback that need one process and no daemon. `test_framework_saves.py` runs them."""

import inspect
import os
import pickle

import pytest
import torch
import transformers
from harness.frameworks.requests_by_call import Requests

import watchdog
from watchdog.integrations.transformers import MeshdogCallback

DATA = [{"x": torch.tensor([index, 1.0]).cos(), "labels": torch.ones(1)} for index in range(7)]
BEST = {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True, "eval_strategy": "steps"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self, x, labels=None):
        return {"loss": (self.weight * torch.nn.functional.dropout(x, 0.2, self.training)).sum().square()}


def trainer_for(folder, *callbacks, **options):
    """Return a trainer with three epochs of four steps."""
    usual = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "learning_rate": 0.05}
    usual |= {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(str(folder), **usual | options)
    callbacks = [MeshdogCallback(), *callbacks]
    return transformers.Trainer(Model(), arguments, train_dataset=DATA, eval_dataset=DATA, callbacks=callbacks)


def train(folder, resume=False, **options):
    """Return the final weights, and the steps at which the trainer evaluated."""
    (trainer := trainer_for(folder, **options)).train(resume_from_checkpoint=resume)
    return trainer.model.weight.tolist(), [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"eval_strategy": "epoch"}, 9),
        (BEST | {"eval_steps": 3, "save_total_limit": 1, "load_best_model_at_end": True}, 6),
    ],
)
def test_a_stop_at_any_call_resumes_exactly(tmp_path, monkeypatch, options, count):
    requests = Requests(monkeypatch)
    unbroken = train(tmp_path / "unbroken", **options)
    assert requests.calls == count
    for call in range(1, count + 1):
        Requests(monkeypatch, call, stop=True)
        with pytest.raises(SystemExit, match="75"):
            train(tmp_path / str(call), **options)
        requests = Requests(monkeypatch)
        assert (train(tmp_path / str(call), resume=True, **options), requests.calls) == (unbroken, count - call)


class Cancels(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **options):
        control.should_save = False


def test_a_save_that_the_trainer_does_not_make_has_failed(tmp_path, monkeypatch, capfd):
    requests = Requests(monkeypatch, 1, stop=True)
    assert trainer_for(tmp_path, Cancels()).train().global_step == 12
    assert (requests.results, os.listdir(tmp_path)) == (["failed"], [])
    assert "meshdog: the trainer did not save when it was asked to" in capfd.readouterr().err


class Raises(transformers.TrainerCallback):
    def on_save(self, args, state, control, **options):
        raise OSError("the upload failed")


def test_a_stop_that_raised_does_not_end_a_second_training(tmp_path, monkeypatch):
    requests, trainer = Requests(monkeypatch, 1, stop=True), trainer_for(tmp_path, Raises())
    with pytest.raises(OSError, match="the upload failed"):
        trainer.train()
    assert (trainer.train().global_step, requests.results) == (12, ["failed"])


class Pickles(transformers.TrainerCallback):
    """Pickles what the callback has added to the trainer, and records the signature that libraries would see."""

    def on_step_end(self, args, state, control, model, **options):
        self.signature = inspect.signature(self.trainer.training_step)
        pickle.dumps((model, self.trainer.callback_handler.callbacks[1]))


def test_each_loss_is_logged_with_the_step_of_the_trainers_log(tmp_path, monkeypatch):
    logged, pickles = {}, Pickles()
    monkeypatch.setattr(watchdog, "log_loss", lambda loss, step: logged.setdefault(step, []).append(loss.item()))
    trainer = pickles.trainer = trainer_for(tmp_path, pickles, logging_steps=1, eval_strategy="epoch")
    trainer.train()
    shown = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
    assert {step: sum(losses) for step, losses in logged.items()} == pytest.approx(shown, abs=1e-4)
    assert sum(map(len, logged.values())) == 3 * len(DATA)
    assert "training_step" not in vars(trainer)
    assert pickles.signature == inspect.signature(trainer.training_step)


def test_another_stand_in_is_kept_and_an_exception_leaves_nothing_that_logs(tmp_path, monkeypatch):
    logged, steps, trainer = [], [], trainer_for(tmp_path, Raises(), save_strategy="epoch")
    monkeypatch.setattr(watchdog, "log_loss", lambda loss, step: logged.append(step))
    own = trainer.training_step = lambda *given, step=trainer.training_step: steps.append(None) or step(*given)
    for _ in range(2):
        with pytest.raises(OSError, match="the upload failed"):
            trainer.train()
    assert len(logged) == len(steps) == 2 * len(DATA)
    trainer.remove_callback(Raises)
    trainer.remove_callback(MeshdogCallback)
    trainer.train()
    trainer.add_callback(MeshdogCallback(log_loss=False))
    trainer.train()
    assert (len(logged), trainer.training_step) == (2 * len(DATA), own)
