"""Trains with the Transformers trainer in many healthy ways, and then wrongly. See `faults.py`."""

import os
import pickle
from pathlib import Path

import faults
import torch
import transformers

from watchdog.integrations.transformers import MeshdogCallback

os.environ["LOCAL_RANK"] = "0"
DATA = [{"x": sample, "labels": 0} for sample in faults.SAMPLES]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = faults.layers()

    def forward(self, x, labels=None):
        return {"loss": faults.loss_of(self.network, x)}


class Faulty(Model):
    faults = faults.Faults()

    def forward(self, x, labels=None):
        return super().forward(self.faults.apply(self.network, x, trainer.state.global_step + 1))


def trainer_for(model, is_watched=True, **options):
    usual = {"use_cpu": True, "ddp_backend": "gloo", "ddp_find_unused_parameters": False, "disable_tqdm": True}
    usual |= {"per_device_train_batch_size": 4, "learning_rate": 0.01, "max_steps": 8, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("out", **usual | {"logging_strategy": "no"} | options)
    callbacks = [MeshdogCallback()] if is_watched else []
    return transformers.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA, callbacks=callbacks)


def train_compiled(is_watched):
    trainer_for(model := Model(), is_watched, torch_compile_backend="eager").train()
    return model


faults.assert_same_with_and_without(train_compiled)
for name in [name for name in os.environ if name.startswith("ACCELERATE_DYNAMO")]:
    del os.environ[name]

trainer = trainer_for(model := Model(), save_strategy="epoch", eval_strategy="steps", eval_steps=3)
for _ in range(2):
    trainer.train()
pickle.dumps(model)
torch.distributed.barrier()
trainer = trainer_for(model := Model(), max_steps=16)
trainer.train(resume_from_checkpoint=True)
faults.go_on_alone(model.network)
trainer.evaluate()

Path("healthy").write_text("done")
trainer = trainer_for(Faulty(), max_steps=10**9, gradient_accumulation_steps=2)
trainer.train()
