"""The table of Xid and SXid codes: what each means, how serious it is, and what to do."""

import re
from typing import NamedTuple

from watchdog.core.hardware import FaultSeverity, XidEvent

_RELEASE = "Run `meshdog release-gpus` first: a reset fails while meshdog or another monitor has the GPU open."
RESET = (
    f"Take the node out of use, and reset the GPU (nvidia-smi --gpu-reset). {_RELEASE} If the fault recurs, have the"
    " GPU replaced."
)
REBOOT = "Take the node out of use, and reboot it. If it recurs, have the GPU, its seating and its power checked."
RESET_WHEN_FREE = f"Running work can go on. Reset the GPU (nvidia-smi --gpu-reset) once it is free. {_RELEASE}"
WATCH = "If it recurs, run the maker's diagnostics on that node."
LINKS = f"Take the node out of use, reset its GPUs and NVSwitches, and have its NVLinks checked. {_RELEASE}"
_RESTART = "Restart the job; the node can stay in use. If it recurs on this GPU, have it checked."
_RESTART_VM = "Restart the virtual machine that has the GPU."
DEBUG = "This is usually the program's own fault: run it with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer."
_POWER = "Take the node out of use, and have the GPU's power cables checked."
_SMOOTHING = "Running work can go on. Check the GPU's cooling, and tell its supplier if this lasts."


class Meaning(NamedTuple):
    """What an Xid means. `text` follows a sentence that names the GPU, which it calls "it"."""

    severity: FaultSeverity
    text: str
    advice: str = ""


OFF_THE_BUS = 79
FATAL = (OFF_THE_BUS, 95)  # No running work survives these. The others may need a reset, but a job can keep training.
_NVLINK_ERRORS = (74, *range(144, 151))  # The kernel log's text says whether they were fatal.
_COPY_ENGINE_ERRORS = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_ROWS: tuple[tuple[tuple[int, ...], FaultSeverity, str, str], ...] = (
    ((13,), FaultSeverity.WARNING, "a kernel raised an exception", DEBUG),
    ((31,), FaultSeverity.WARNING, "a kernel made a bad memory access", DEBUG),
    ((11, 25, 32, 69, 80), FaultSeverity.WARNING, "it was sent damaged or illegal commands", DEBUG),
    ((8,), FaultSeverity.PROCESS, "its work stopped advancing", _RESTART),
    (_COPY_ENGINE_ERRORS, FaultSeverity.PROCESS, "a copy engine failed", _RESTART),
    ((60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139), FaultSeverity.PROCESS, "a media engine failed", _RESTART),
    ((94,), FaultSeverity.PROCESS, "a memory error struck one process", _RESTART),
    ((43,), FaultSeverity.NOTE, "a process's work was halted", ""),
    ((45,), FaultSeverity.NOTE, "the driver cleaned up after an earlier error or a kill", ""),
    ((48, 171, 172), FaultSeverity.NODE, "its memory had an error that ECC could not correct", RESET),
    ((63,), FaultSeverity.NOTE, "a memory row was marked for remapping", ""),
    ((92,), FaultSeverity.WARNING, "ECC is correcting many memory errors", WATCH),
    ((64,), FaultSeverity.NODE, "a memory row could not be remapped", RESET),
    ((95,), FaultSeverity.NODE, "a memory error could not be confined to one process", RESET),
    ((140,), FaultSeverity.NODE, "it did not recover from an ECC error", RESET),
    ((46, 109, 158), FaultSeverity.NODE, "it stalled, and timed out", RESET),
    ((62, 169), FaultSeverity.NODE, "an internal controller halted", RESET),
    ((167,), FaultSeverity.NODE, "its PCIe link had a fatal timeout", REBOOT),
    ((151,), FaultSeverity.NODE, "it could not renew its encryption keys", _RESTART_VM),
    ((159,), FaultSeverity.DOUBT, "its link to the CPU had an error", _RESTART),
    ((166, 170), FaultSeverity.DOUBT, "an encrypted NVLink had an error", LINKS),
    ((168,), FaultSeverity.WARNING, "it has less memory, after errors in a protected region", WATCH),
    ((163, 164, 165), FaultSeverity.WARNING, "its power smoothing is off or wearing out", _SMOOTHING),
    ((162,), FaultSeverity.NOTE, "its power smoothing is on again", ""),
    ((110,), FaultSeverity.NODE, "it had a security fault", RESET),
    ((143,), FaultSeverity.NODE, "it failed to initialise", RESET),
    ((119, 120), FaultSeverity.NODE, "its GSP firmware failed or does not answer", RESET),
    ((79,), FaultSeverity.NODE, "it has fallen off the bus", REBOOT),
    ((54,), FaultSeverity.NODE, "it lacks auxiliary power", _POWER),
    (_NVLINK_ERRORS, FaultSeverity.DOUBT, "it had an NVLink error", LINKS),
    ((136, 155), FaultSeverity.NODE, "an NVLink failed", RESET),
    ((156,), FaultSeverity.NODE, "one of its units was retired", RESET),
    ((154,), FaultSeverity.DOUBT, "the driver asks for a recovery action", RESET),
    ((37, 38, 44, 66, 67, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161), FaultSeverity.NOTE, "a notice", ""),
)
_TABLE = {code: Meaning(severity, text, advice) for codes, severity, text, advice in _ROWS for code in codes}
_UNKNOWN = Meaning(FaultSeverity.WARNING, "a code that meshdog does not know", "Look it up in NVIDIA's Xid catalog.")
_ALWAYS_FATAL_SXIDS = frozenset((10003, 12020, 22003, 22011, *range(23001, 23018)))
_NONFATAL, _FATAL = re.compile(r"\bnon-?fatal\b", re.I), re.compile(r"\bfatal\b", re.I)


def classify(event: XidEvent) -> Meaning:
    """Return what an Xid or SXid means. For some codes that depends on its text in the kernel log."""
    if event.switch:
        return _classify_sxid(event)
    meaning = _TABLE.get(event.code, _UNKNOWN)
    if event.code == 154:
        return _classify_recovery(meaning, event.text.lower().rpartition(" to ")[2])
    if event.code in _NVLINK_ERRORS and _NONFATAL.search(event.text):
        return Meaning(FaultSeverity.WARNING, "it had an NVLink error that was not fatal", WATCH)
    if event.code in _NVLINK_ERRORS and _FATAL.search(event.text):
        return Meaning(FaultSeverity.NODE, "it had a fatal NVLink error", LINKS)
    return meaning


def _classify_sxid(event: XidEvent) -> Meaning:
    if event.code in _ALWAYS_FATAL_SXIDS:
        return Meaning(FaultSeverity.FABRIC, "it had an error that is fatal to the whole fabric", LINKS)
    if _NONFATAL.search(event.text):
        return Meaning(FaultSeverity.WARNING, "it had an error that was not fatal", WATCH)
    if _FATAL.search(event.text):
        return Meaning(FaultSeverity.DOUBT, "one of its links had a fatal error", LINKS)
    return Meaning(FaultSeverity.NOTE, "more on an earlier error")


def _classify_recovery(unspecified: Meaning, action: str) -> Meaning:
    """Return what Xid 154 means, given the recovery action that its text asks for."""
    if "none" in action:
        return Meaning(FaultSeverity.NOTE, "it no longer needs a recovery action")
    if "drain" in action:
        return Meaning(FaultSeverity.WARNING, "the driver asks that it be drained", RESET_WHEN_FREE)
    if "reboot" in action:  # Only DOUBT: after one GPU's fault, the node's working GPUs may report this too.
        return Meaning(FaultSeverity.DOUBT, "the driver asks for a reboot", REBOOT)
    return Meaning(FaultSeverity.NODE, "the driver asks for a reset", RESET) if "reset" in action else unspecified
