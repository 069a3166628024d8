"""Trains with the Transformers trainer on two nodes of one rank, and resumes exactly. `training.py` has the flags."""

import os

import torch
import training
import transformers
from training import ACCUMULATE, BATCH, WIDTH
from transformers.trainer_utils import get_last_checkpoint


class Model(torch.nn.Module):
    def __init__(self, step_s=0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.step_s = torch.nn.Linear(WIDTH, WIDTH), step_s

    def forward(self, x):
        training.pause(self.step_s)
        return {"loss": (self.layer(torch.nn.functional.dropout(x, 0.1)) - x.sin()).square().mean()}


class Trainer(transformers.Trainer):
    def _save_checkpoint(self, *arguments, **options):  # A just-in-time checkpoint sends no event.
        training.record("saves", self.state.global_step)
        super()._save_checkpoint(*arguments, **options)


class Progress(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **options):
        training.announce()

    def on_step_end(self, args, state, control, **options):
        training.record("steps", state.global_step)

    def on_save(self, args, state, control, **options):
        training.record("on-save", state.global_step)


def train(folder, step_s):
    callbacks = [Progress()]
    if flags.handler == "meshdog":
        from watchdog.integrations.transformers import MeshdogCallback

        callbacks.insert(0, MeshdogCallback())
    options = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_steps=flags.steps,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATE,
        dataloader_num_workers=1,
        learning_rate=0.01,
        lr_scheduler_type="inverse_sqrt",  # It does not depend on --steps.
        save_strategy="no",
        save_total_limit=1,
        logging_strategy="no",
        disable_tqdm=True,
        enable_jit_checkpoint=flags.handler == "own",
    )
    data = [{"x": sample} for sample in training.samples()]
    trainer = Trainer(model := Model(step_s), options, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if os.path.isdir(folder) else None)
    return model


if __name__ == "__main__":
    if "RANK" not in os.environ:  # srun has started it, and Accelerate reads torchrun's variables.
        os.environ |= {"RANK": os.environ["SLURM_PROCID"], "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    flags = training.parse_flags("own")
    training.run(train, flags)
