"""Adds to a finding whose fault it is, and the signature by which a repeat of it is recognised."""

import hashlib
import re
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core.failures import Failure, FaultOf
from watchdog.core.nccl_errors import Explanation
from watchdog.core.samples import Call, Error, Exit, RankReport, Stack
from watchdog.core.verdicts import Finding

_NATIVE_CRASHES = (-4, -6, -7, -8, -11)  # SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
# Errors that a broken GPU, driver or disk can give. A tensor on the wrong device also mentions CUDA, but is not one.
_HARDWARE_ERROR = re.compile(
    r"(CUDA|HIP|cuDNN|NCCL|NVML|ECC|Triton)( driver| runtime| unknown)? ([Ee]rror|failure|initialization)"
    r"|(CUBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS|NVML_|No CUDA GPUs|no NVIDIA driver"
    r"|\[Errno (5|6|19|28|30|107|116|121)\]|killed by signal: (Bus error|Segmentation fault|Illegal instruction)"
)
_CODE_ERROR = re.compile("device-side assert|invalid configuration argument|invalid device ordinal")
# Libraries wrap a service's outage in exceptions of their own, which keep such a name or the original's words.
_OUTAGE_TYPE = re.compile("Connect|Timeout|URLError|gaierror|SSLError|ProtocolError|IncompleteRead|ChunkedEncoding")
_OUTAGE = re.compile(
    r"connection (refused|reset|aborted|closed|broken)|timed out|could(n't| not) (connect|resolve)|max retries exceeded"
    r"|temporary failure|temporarily unavailable|network is unreachable|no route to host|too many requests|slow ?down"
    r"|service ?unavailable|bad gateway|gateway time-?out|internal server error|\b5\d\d server error",
    re.I,
)
_PYTHON_WAITS = ("threading.py", "queue.py", "queues.py", "selectors.py", "synchronize.py", "subprocess.py", "_base.py")


def signature_of(*parts: object) -> str:
    """Return a short hash of these values, which is the same on every node."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]


def _place(stack: Stack) -> tuple[tuple[str, int], ...]:
    """Return a stack's innermost lines. Folders are left out, because they may differ between nodes."""
    return tuple((file.rpartition("/")[2], line) for file, line, _ in stack[:8])


def _of_error(error: Error) -> str:
    """Return an exception's signature. The message is left out, because it may hold an address, a size or a time."""
    return signature_of(error.type, _place(error.stack))


def step_of(rank: RankReport) -> int | None:
    """Return the rank's step, or its count of beats if it gives no step, or None before its first beat."""
    return None if not rank.beats else rank.beats if rank.step is None else rank.step


def _failure(rank: RankReport, signature: str, may_pass: bool, may_be_hardware: bool = False) -> Failure:
    is_counted = bool(rank.beats) and (rank.automatic or rank.step is None)
    return Failure(signature, step_of(rank), is_counted, may_pass, may_be_hardware)


def with_exception(finding: Finding, rank: RankReport, error: Error) -> Finding:
    """A rank's own exception is the code's fault, unless broken hardware or a service's outage could raise it too."""
    is_hardware = bool(_HARDWARE_ERROR.search(error.message)) and not _CODE_ERROR.search(error.message)
    is_outage = not is_hardware and bool(_OUTAGE_TYPE.search(error.type) or _OUTAGE.search(error.message))
    may_pass = error.origin != "own" or is_outage
    fault_of = FaultOf.UNKNOWN if may_pass or is_hardware else FaultOf.CODE
    return replace(finding, failure=_failure(rank, _of_error(error), may_pass, is_hardware), fault_of=fault_of)


def with_other_ranks(finding: Finding, ranks: Iterable[RankReport]) -> Finding:
    """Return the finding as the code's fault, if its exception was raised at the same place on several nodes."""
    signature = finding.failure.signature
    nodes = {rank.node for rank in ranks if rank.error and _of_error(rank.error) == signature}
    if len(nodes) < 2 or finding.failure.may_pass or finding.infrastructure:
        return finding
    return replace(finding, fault_of=FaultOf.CODE, failure=replace(finding.failure, may_be_hardware=False))


def with_nccl_error(finding: Finding, explained: Explanation) -> Finding:
    if explained.blames == "mismatch":
        return replace(finding, fault_of=FaultOf.CODE, failure=replace(finding.failure, may_pass=False))
    if explained.blames == "rank":
        failure = replace(finding.failure, may_pass=False, may_be_hardware=True)
        return replace(finding, fault_of=FaultOf.NODE if explained.infrastructure else FaultOf.UNKNOWN, failure=failure)
    return replace(finding, fault_of=FaultOf.NETWORK) if explained.infrastructure else finding


def with_exit(finding: Finding, rank: RankReport, exit: Exit) -> Finding:
    """A signal that came from outside may pass. An exit that the rank chose, or a crash in native code, may repeat."""
    is_native = exit.status in _NATIVE_CRASHES
    is_code = exit.out_of_memory or (exit.orderly if exit.status is None else 0 <= exit.status <= 128)
    # A script may exit with one status for every error. With no place to compare, it must be the very same step.
    signature = signature_of(exit.status, step_of(rank) if is_code else None)
    failure = _failure(rank, signature, not (is_native or is_code), is_native)
    return replace(finding, failure=failure, fault_of=FaultOf.CODE if is_code else FaultOf.UNKNOWN)


def with_mismatch(finding: Finding, members: list[RankReport], sites: Iterable[Stack] = ()) -> Finding:
    """`sites` are where the members issued the collectives that differ. By default, use where they wait."""
    places = sorted({_place(stack) for stack in sites or (rank.stack for rank in members)})
    furthest = max(members, key=lambda rank: (bool(rank.beats), step_of(rank) or 0), default=RankReport(0))
    return replace(finding, failure=_failure(furthest, signature_of(places), may_pass=False))


def with_hang(finding: Finding, culprits: list[RankReport], has_stuck_gpu: bool = False) -> Finding:
    """A hang is the code's fault if its culprit sleeps, runs Python, or blocks on no device or service."""
    if not culprits:
        return replace(finding, fault_of=FaultOf.NETWORK if finding.infrastructure else FaultOf.UNKNOWN)
    rank = culprits[0]
    in_native_call = rank.gpu is not None and bool(rank.gpu.uuids) and not (rank.stopped or _is_in_python(rank))
    is_on_disk = any(process.state == "disk-sleep" for process in filter(None, (rank.process, *rank.workers)))
    is_hardware = has_stuck_gpu or is_on_disk or (in_native_call and _is_in_torch(rank))
    is_code = not (is_hardware or in_native_call or rank.stopped or rank.has_waited_outside)
    failure = _failure(rank, signature_of(_place(rank.stack)), True, is_hardware)
    return replace(finding, failure=failure, fault_of=FaultOf.CODE if is_code else FaultOf.UNKNOWN)


def _is_in_python(rank: RankReport) -> bool:
    """Return whether the rank runs Python, sleeps, or waits in one of Python's own modules."""
    runs = rank.still_s is not None and rank.still_s < rank.quiet_s / 2
    return runs or rank.sleeps or any(file.rpartition("/")[2] in _PYTHON_WAITS for file, _, _ in rank.stack[:1])


def _is_in_torch(rank: RankReport) -> bool:
    return rank.call in (Call.SYNCHRONIZE, Call.BACKWARD) or any("/torch/" in file for file, _, _ in rank.stack[:1])
