"""A torch_xla job.

It has no rendezvous address by which meshdog could identify it, so give its name and its first host.
On every host, run:

MESHDOG_JOB=mine MESHDOG_KEY=... meshdog run --peer FIRST_HOST -- python xla.py
"""

import torch
import torch_xla

import watchdog


def train(index: int) -> None:
    total = torch.zeros(1, device=torch_xla.device())
    watchdog.init()  # Call this after the XLA runtime has started, because the rank comes from the runtime.
    for step in range(1000):
        total += 1
        torch_xla.sync()
        watchdog.beat(step)
    watchdog.done()


if __name__ == "__main__":
    torch_xla.launch(train)
