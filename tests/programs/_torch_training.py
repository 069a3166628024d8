"""What the torch programs share. Like them, it never imports `watchdog`."""

import os
import time

import torch

# The first optimizer imports this module, whose default arguments keep the process group if one exists by then.
# gloo's threads then outlive destroy_process_group(), and can abort the process as it exits.
import torch.distributed.nn


def fit(seconds=0.3):
    """Step until the test has seen that this program is watched, and then for so many seconds. Return the optimizer."""
    torch.manual_seed(0)
    weights = torch.randn(3, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.1, momentum=0.5)
    while not os.path.exists(os.environ["TEST_SEEN"]):
        optimizer.step()  # With no gradient, it changes nothing.
        time.sleep(0.02)
    for _ in range(round(seconds / 0.05)):
        optimizer.zero_grad()
        (weights - torch.randn(3)).square().sum().backward()
        optimizer.step()
        time.sleep(0.05)
    return optimizer
