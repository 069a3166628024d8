"""Checks of the Lightning callback that need one process and no daemon. `test_framework_saves.py` runs them."""

import os
import pickle
import signal
import time

import lightning
import pytest
import torch
from harness.frameworks.requests_by_call import Requests
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment

from watchdog.common import shm_layout
from watchdog.hook import calls
from watchdog.integrations.lightning import MeshdogCallback

BATCHES = 7


class Loader:
    seen = 0

    def __len__(self):
        return BATCHES

    def __iter__(self):
        for _ in range(self.seen % BATCHES, BATCHES):
            self.seen += 1
            yield torch.tensor([self.seen, 1.0]).cos()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Model(lightning.LightningModule):
    """Its state depends on every hook, on the data's order, and on the scheduler."""

    def __init__(self, schedule):
        super().__init__()
        self.weight, self.schedule = torch.nn.Parameter(torch.ones(2)), schedule
        self.register_buffer("hooks", torch.zeros(4))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": self.schedule}]

    def training_step(self, batch, index):
        return (self.weight * batch).sum().square()

    def validation_step(self, batch, index):
        self.hooks[0] += 1

    def on_train_epoch_start(self):
        self.hooks[1] += 1

    def on_train_batch_end(self, *arguments):
        self.hooks[2] += 1

    def on_train_epoch_end(self):
        self.hooks[3] += 1


def trainer_for(folder, callback=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    callbacks = [callback or MeshdogCallback(), ModelCheckpoint(folder, save_top_k=0)]
    return lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet | {"max_epochs": 3} | options)


def fit(folder, schedule="step", callback=None, **options):
    """Train, from the last checkpoint if there is one. Return the model's state, and the step that loggers use."""
    trainer = trainer_for(folder, callback, **options)
    trainer.fit(model := Model(schedule), Loader(), torch.ones(1, 2), ckpt_path="last")
    return model.weight.tolist(), model.hooks.tolist(), trainer.fit_loop.epoch_loop._batches_that_stepped


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"schedule": "epoch", "accumulate_grad_batches": 2}, 9),
        ({"schedule": "step", "val_check_interval": 3}, 12),
        ({"schedule": "epoch", "limit_val_batches": 0, "max_epochs": -1, "max_steps": 16}, 13),
    ],
)
def test_a_stop_at_any_call_resumes_exactly(tmp_path, monkeypatch, options, count):
    requests = Requests(monkeypatch)
    unbroken = fit(tmp_path, **options)
    assert (requests.calls, os.listdir(tmp_path)) == (count, [])
    for call in range(1, count + 1):
        Requests(monkeypatch, call, stop=True)
        with pytest.raises(SystemExit, match="75"):
            fit(tmp_path / str(call), **options)
        requests = Requests(monkeypatch)
        assert (fit(tmp_path / str(call), **options), requests.calls) == (unbroken, count - call)


def test_a_job_that_validates_after_every_step_still_saves(tmp_path, monkeypatch):
    Requests(monkeypatch, 1)
    fit(tmp_path, val_check_interval=1)
    assert torch.load(tmp_path / "last-meshdog.ckpt")["global_step"] == 3


class Writer(TorchCheckpointIO):
    """Writes slowly, and like a sharded strategy as a folder. It may fail half way."""

    def __init__(self, fails=False):
        self.fails = fails

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        time.sleep(0.1)
        os.mkdir(path)
        if self.fails:
            raise OSError("no space")
        open(f"{path}/{checkpoint['global_step']}", "w").close()


def test_only_a_complete_checkpoint_replaces_the_last(tmp_path, monkeypatch):
    def save_at(call, plugin):
        requests = Requests(monkeypatch, call)
        trainer_for(tmp_path, plugins=plugin, max_epochs=1).fit(Model("step"), Loader())
        return requests.results, os.listdir(tmp_path / "last-meshdog.ckpt")

    assert save_at(1, AsyncCheckpointIO(Writer())) == (["saved"], ["1"])
    with pytest.raises(OSError, match="no space"):
        save_at(2, Writer(fails=True))
    assert os.listdir(tmp_path / "last-meshdog.ckpt") == ["1"]
    assert save_at(3, Writer()) == (["saved"], ["3"])
    assert os.listdir(tmp_path) == ["last-meshdog.ckpt"]


def test_training_goes_on_if_the_folder_cannot_be_written(tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    requests = Requests(monkeypatch, 1, stop=True)
    trainer_for(tmp_path / "file/folder", max_epochs=1).fit(Model("step"), Loader())
    assert (requests.results, requests.calls) == (["failed"], BATCHES - 1)
    assert "meshdog: the checkpoint was not saved: cannot write in" in capfd.readouterr().err


def test_a_trainer_can_be_pickled_and_fitted_again_with_no_daemon(tmp_path):
    trainer = pickle.loads(pickle.dumps(trainer_for(tmp_path, MeshdogCallback(save_every="15m"), max_epochs=1)))
    trainer.fit(model := Model("step"), Loader())
    cells = calls.current_client().cells
    first_calls, trainer.fit_loop.max_epochs = cells[shm_layout.SAVE_CALLS], 2
    intervals = [cells[shm_layout.SAVE_EVERY_MS]]
    model.on_train_epoch_end = lambda: intervals.append(cells[shm_layout.SAVE_EVERY_MS])
    trainer.fit(model, Loader())
    assert (cells[shm_layout.SAVE_CALLS] - first_calls, intervals) == (BATCHES - 1, [0, 900_000])
    assert (os.listdir(tmp_path), "advance" in vars(trainer.fit_loop.epoch_loop)) == ([], False)


def test_saving_can_be_turned_off(tmp_path, monkeypatch):
    requests = Requests(monkeypatch, 1)
    fit(tmp_path, callback=MeshdogCallback(save_on_request=False))
    assert requests.calls == 0


@pytest.mark.parametrize(
    ("options", "needed"), [({}, 1), ({"auto_requeue": False}, 0), ({"requeue_signal": signal.SIGHUP}, 0)]
)
def test_sigusr1_is_left_to_lightnings_requeueing(tmp_path, monkeypatch, options, needed):
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "1", "SLURM_NODELIST": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    fit(tmp_path, plugins=SLURMEnvironment(**options), max_epochs=1)
    assert calls.current_client().cells[shm_layout.NEEDS_SIGUSR1] == needed
