"""Trains with Lightning on two nodes of one rank, and resumes exactly. `training.py` has the flags."""

import lightning
import torch
import training
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from training import ACCUMULATE, BATCH, BATCHES, WIDTH


class Loader:
    """A shuffling loader with a worker. Lightning saves its state, and would otherwise start the epoch's data anew."""

    def __init__(self, rank):
        self.rank, self.seen, self.samples = rank, 0, training.samples()

    def __len__(self):
        return BATCHES

    def __iter__(self):
        epoch, start = divmod(self.seen, BATCHES)
        order = torch.randperm(len(self.samples), generator=torch.Generator().manual_seed(epoch))
        batches = order.view(2, BATCHES, BATCH)[self.rank, start:].tolist()
        for batch in torch.utils.data.DataLoader(self.samples, batch_sampler=batches, num_workers=1):
            self.seen += 1
            yield batch

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Model(lightning.LightningModule):
    """It draws no random numbers as it trains, because Lightning's checkpoints do not have the generators' states."""

    def __init__(self, step_s=0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.step_s = torch.nn.Linear(WIDTH, WIDTH), step_s

    def train_dataloader(self):
        return Loader(self.global_rank)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_start(self):
        training.announce()

    def training_step(self, batch, index):
        training.pause(self.step_s)
        return (self.layer(batch) - batch.sin()).square().mean()

    def on_train_batch_end(self, output, batch, index):
        if (index + 1) % ACCUMULATE == 0:
            training.record("steps", self.global_step)

    def on_save_checkpoint(self, checkpoint):
        training.record("saves", self.global_step)


def train(folder, step_s):
    callbacks = [ModelCheckpoint(folder, save_top_k=0)]
    if flags.handler == "meshdog":
        from watchdog.integrations.lightning import MeshdogCallback

        callbacks.append(MeshdogCallback())
    elif flags.handler == "on-exception":
        callbacks.append(OnExceptionCheckpoint(folder))
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=1,
        num_nodes=2,
        max_steps=flags.steps,
        accumulate_grad_batches=ACCUMULATE,
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model := Model(step_s), ckpt_path="last")
    return model


if __name__ == "__main__":
    flags = training.parse_flags("own", "on-exception")
    training.run(train, flags)
