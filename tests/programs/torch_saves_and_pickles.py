"""An unchanged torch script gets the same weights and threads, and can copy, pickle and save what it holds."""

import copy
import pickle
import sys
import threading

import torch
from _torch_training import fit

settings = {"on_failure": sys.exit}
optimizer = fit()
print(pickle.loads(pickle.dumps(optimizer)).state_dict(), copy.deepcopy(optimizer).state_dict(), torch.rand(1))
print(threading.active_count(), pickle.dumps(settings), pickle.dumps(torch.distributed.init_process_group))
torch.save(optimizer.param_groups[0]["params"], "weights.pt")
