"""Trains with Lightning in many healthy ways, and then wrongly. See `faults.py`."""

import gc
import os
import pickle
from pathlib import Path

import faults
import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner

from watchdog.integrations.lightning import MeshdogCallback

os.environ |= {"NODE_RANK": os.environ["RANK"], "LOCAL_RANK": "0"}


def loader():
    return torch.utils.data.DataLoader(faults.SAMPLES, batch_size=4)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.lr = faults.layers(), 0.01

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)

    def training_step(self, batch, index):
        return faults.loss_of(self.network, batch)

    def validation_step(self, batch, index):
        return torch.tensor(torch.nan)


class Manual(Model):
    """Two optimizers take turns, as in a GAN."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.01) for part in (self.network[:2], self.network[2])]

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss := faults.loss_of(self.network, batch))
                optimizer.step()
        return [None, loss, {"other": loss}][index % 3]


class Gathers(Model):
    """Every rank computes the loss of all ranks' batches, as in contrastive learning."""

    def training_step(self, batch, index):
        return faults.loss_of(self.network, self.all_gather(batch).flatten(0, 1))


class Faulty(Model):
    faults = faults.Faults()

    def training_step(self, batch, index):
        return {"loss": super().training_step(self.faults.apply(self.network, batch, self.global_step), index)}


def trainer_for(is_watched=True, log_loss=True, **options):
    usual = {"accelerator": "cpu", "strategy": "ddp", "devices": 1, "num_nodes": torch.distributed.get_world_size()}
    usual |= dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    callbacks = [MeshdogCallback(log_loss=log_loss)] if is_watched else []
    return lightning.Trainer(callbacks=callbacks, **usual | {"max_epochs": 1} | options)


def train_compiled(is_watched):
    trainer_for(is_watched).fit(torch.compile(model := Model(), backend="eager"), loader())
    return model


faults.assert_same_with_and_without(train_compiled)

# The search for a learning rate goes on until the loss is NaN.
trainer, model = trainer_for(), Model()
search = Tuner(trainer).lr_find(model, loader(), max_lr=1e30, num_training=8, early_stop_threshold=None)
assert not torch.tensor(search.results["loss"]).isfinite().all()
model.lr = 0.01
for epochs in (1, 2):
    trainer.fit_loop.max_epochs = epochs
    trainer.fit(model, loader(), loader())
    trainer.save_checkpoint("saved")
pickle.dumps((model, trainer.callbacks))
trainer_for(max_epochs=3, accumulate_grad_batches=2).fit(model := Model(), loader(), ckpt_path="saved")
faults.go_on_alone(model.network)
trainer_for().validate(model, loader(), verbose=False)

# The first scaled losses overflow.
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
trainer_for(plugins=MixedPrecision("16-mixed", "cpu", scaler)).fit(Model(), loader())
assert scaler.get_scale() < 2.0**24
trainer_for(strategy="ddp_find_unused_parameters_true").fit(Manual(), loader())
trainer_for(log_loss=False, max_epochs=3).fit(Gathers(), loader())

del scaler
gc.collect()  # While there is a scaler, a NaN is reported only if it lasts.
Path("healthy").write_text("done")
trainer_for(max_epochs=-1).fit(Faulty(), loader())
