"""An unchanged torch script may use loader workers and a process group, and destroy that group."""

import os

import torch
import torch.distributed as dist
from _torch_training import fit

dist.init_process_group("gloo", init_method=f"file://{os.environ['TMPDIR']}/store", rank=0, world_size=1)
fit()
for batch in torch.utils.data.DataLoader(range(6), batch_size=2, num_workers=2, multiprocessing_context="fork"):
    dist.all_reduce(batch)
    print(batch)
dist.destroy_process_group()
log = open("unclosed.txt", "w")
log.write("finished\n")
