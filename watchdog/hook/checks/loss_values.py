"""Gets a number out of whatever is passed to `log_loss`, without waiting for a GPU."""

import struct
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from watchdog.hook.checks.transfers import Transfers, is_capturing, is_plain

_FORMATS = {"torch.float64": "d", "torch.float32": "f", "torch.float16": "e", "torch.bfloat16": "f"}


def transfer(loss: Any, transfers: Transfers, receiver: Callable[[float], None]) -> bool:
    """Queue a loss's value, or the mean of its values, for `receiver`. Return False if it is no number or tensor."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(loss, torch.Tensor):
        if type(loss) is torch.Tensor and loss.is_cpu and not loss.ndim and type(value := loss.item()) is float:
            transfers.add(value, receiver)  # The usual case, with the fewest calls.
        else:
            _transfer_tensor(torch, getattr(loss, "_local_tensor", loss), transfers, receiver)
        return True
    if type(loss).__module__ == "numpy" and loss.dtype.kind in "fiu":
        loss = loss.ravel().tolist()
    values = loss if isinstance(loss, (list, tuple)) else [loss]
    if not all(isinstance(value, (int, float)) for value in values):
        return False
    if values:
        transfers.add(sum(values) / len(values), receiver)
    return True


def _transfer_tensor(torch: Any, tensor: Any, transfers: Transfers, receiver: Callable[[float], None]) -> None:
    if not is_plain(torch, tensor) or tensor.is_complex() or (tensor.is_cuda and is_capturing(torch)):
        return
    if tensor.numel() > 1 or str(tensor.dtype) not in _FORMATS:
        tensor = tensor.detach().mean(dtype=torch.float32)
    if tensor.is_cpu:
        transfers.add(tensor.item(), receiver)
    else:
        transfers.add_tensor(torch, tensor.detach().view(1), partial(_decode, _FORMATS[str(tensor.dtype)], receiver))


def _decode(code: str, receiver: Callable[[float], None], data: bytes) -> None:
    receiver(struct.unpack(f"<{code}", data.rjust(struct.calcsize(code), b"\0"))[0])  # bfloat16 is half a float32.
