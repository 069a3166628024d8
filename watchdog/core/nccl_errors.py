"""Recognises NCCL's error messages, and explains them in plain words."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from watchdog.core import fmt
from watchdog.core.hardware import Hardware
from watchdog.core.samples import RankReport

_CONNECT = re.compile(
    r"connect(?: to (?P<host>[^\s<]{1,64})<(?P<port>\d{1,5})>)? (?:failed ?:|returned) ?(?P<why>[^\n,]{1,80})", re.I
)
_PEER = re.compile(r"(?:remote peer|from peer) ([^\s<]{1,255})<")
_SOCKET_SETTINGS = ("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY")
_IB_SETTINGS = ("NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_IB_TIMEOUT")
_SET_IFNAME = "Set NCCL_SOCKET_IFNAME on every node to an interface that reaches all the others"


class Explanation(NamedTuple):
    """What one NCCL error means, and what to do about it."""

    notes: tuple[str, ...]
    advice: str
    # "rank" if the fault is on the rank's own side, "network", "mismatch" if ranks disagree on a collective,
    # or "" if another rank may have caused it.
    blames: str
    infrastructure: bool = False  # Hardware or the network is at fault, and not the job.
    whole_node: bool = False  # Any rank on that node would fail in the same way.


class _KnownError(NamedTuple):
    """A pattern in NCCL's messages, and its explanation. See `Explanation` for the fields that they share."""

    pattern: str
    text: str  # Follows "NCCL on rank N".
    advice: str
    blames: str = "rank"
    settings: tuple[str, ...] = ()  # The environment variables to show.
    infrastructure: bool = False
    whole_node: bool = False


# The first match is used, so specific patterns come before general ones.
_KNOWN_ERRORS = (
    _KnownError(
        "(?i:collective mismatch|message truncated)",
        "received a message of another size than it expected",
        "Every rank must issue the same collectives in the same order, on tensors of one size and type.",
        "mismatch",
    ),
    _KnownError(
        "retrieving ncclUniqueId",
        "could not fetch a new communicator's ncclUniqueId, which the group's first rank puts in torch's store",
        "That rank had died, or had not reached the group's first collective in time: look at what it was doing.",
        "",
    ),
    _KnownError(
        r"(?i:NVLS\b[^\n]*(fail|error)|(fail|error)[^\n]*NVLS\b|fabric ?manager)"
        "|system not yet initialized|failure 802",
        "could not use the node's NVSwitches, which its Fabric Manager sets up",
        "On that node, check that nvidia-fabricmanager runs and matches the driver; then reset the GPUs and restart"
        " it. Until then, NCCL_NVLS_ENABLE=0 may get round it.",
        whole_node=True,
        infrastructure=True,
    ),
    _KnownError(
        "CUDA driver version is insufficient|CUDA driver is a stub|[Dd]river/library version mismatch",
        "found the node's NVIDIA driver unfit for this CUDA",
        "Update that node's driver, or reboot the node if the driver has just been updated.",
        whole_node=True,
    ),
    _KnownError(
        "no socket interface found",
        "found no network interface that it may use",
        f"{_SET_IFNAME}.",
        settings=_SOCKET_SETTINGS,
        whole_node=True,
    ),
    _KnownError(
        "Duplicate GPU detected|Multiple Ranks are using the same GPU",
        "found two ranks on one GPU",
        "Call torch.cuda.set_device(LOCAL_RANK) first, and start no more ranks than the node has GPUs.",
        settings=("CUDA_VISIBLE_DEVICES",),
    ),
    _KnownError(
        r"Error while \w+( to)? shared memory segment|failed to extend /dev/shm",
        "could not get shared memory in /dev/shm",
        "Make /dev/shm larger: --shm-size in Docker, or a memory-backed emptyDir in Kubernetes.",
        whole_node=True,
    ),
    _KnownError(
        r"Cuda failure (\d+ )?'out of memory'|Failed to CUDA (host )?[cm]?alloc",
        "ran out of GPU memory for its own buffers",
        "Leave more GPU memory free: NCCL allocates outside torch's cache.",
    ),
    _KnownError(
        r"ibv_(reg_mr\w*|create_cq|create_qp) failed",
        "could not register memory with the InfiniBand card",
        "Lift the limit on locked memory: ulimit -l unlimited, or --ulimit memlock=-1 in Docker.",
        whole_node=True,
    ),
    _KnownError(
        "ibv_modify_qp failed",
        "could not set up an InfiniBand or RoCE connection",
        "Check that both nodes use cards of one fabric, and on RoCE the same kind of GID.",
        "network",
        _IB_SETTINGS,
        infrastructure=True,
    ),
    _KnownError(
        "NET/IB.{0,40}Got (completion|CQE)",
        "had an InfiniBand or RoCE transfer fail",
        "If no rank had died by then, check the links and switches between the two nodes.",
        "",
        _IB_SETTINGS,
        infrastructure=True,
    ),
    _KnownError(
        "Connection closed by remote peer|ncclRemoteError|remote process exited",
        "lost its connection to another rank",
        "Look at why that rank ended, or at the network to it.",
        "",
    ),
    _KnownError(
        "ncclUnhandledCudaError|unhandled cuda error|Cuda failure",
        "had a CUDA call fail",
        "An earlier kernel of that rank may have failed: CUDA_LAUNCH_BLOCKING=1 shows which. Also try NCCL_DEBUG=WARN.",
    ),
    _KnownError(
        "ncclInvalidUsage|ncclInvalidArgument|invalid usage",
        "was called or set up wrongly",
        "Run with NCCL_DEBUG=WARN to see how.",
    ),
    _KnownError(
        "ncclSystemError|ncclInternalError|unhandled system error",
        "had a system call or an internal check fail",
        "Run with NCCL_DEBUG=WARN to see which.",
        "",
    ),
)


def explain(rank: RankReport, hardware: Mapping[str, Hardware]) -> Explanation | None:
    """Return an explanation of the rank's exception, if it is a known NCCL error."""
    error = rank.error or rank.in_flight
    if error is None or "nccl" not in error.message.lower():
        return None
    if found := _CONNECT.search(error.message):
        return _failed_connect(rank, found, hardware)
    known = next((known for known in _KNOWN_ERRORS if re.search(known.pattern, error.message)), None)
    if known is None:
        return None
    note = f"NCCL on rank {rank.rank} ({rank.node}) {known.text}"
    if peer := _PEER.search(error.message):
        note += f"; the other end is {_with_owners(peer[1], rank, hardware)}"
    settings = (f"its settings: {_settings(rank, known.settings)}",) if known.settings else ()
    return Explanation((note, *settings), known.advice, known.blames, known.infrastructure, known.whole_node)


def _failed_connect(rank: RankReport, found: re.Match[str], hardware: Mapping[str, Hardware]) -> Explanation:
    """Explain a failed TCP connection, with the rank's network settings and its node's addresses."""
    host, port = found["host"], found["port"]
    target = f"port {port} of {_with_owners(host, rank, hardware)}" if host else "another rank"
    notes = [f"NCCL on rank {rank.rank} ({rank.node}) could not connect to {target}: {fmt.printable(found['why'])}"]
    notes.append(f"its settings: {_settings(rank, _SOCKET_SETTINGS)}")
    if own := hardware.get(rank.node, Hardware()).addresses:
        notes.append(f"{rank.node} has " + ", ".join(f"{interface} {address}" for interface, address in own[:8]))
    return Explanation(tuple(notes), f"{_SET_IFNAME}, and open all TCP ports between them on it.", "network", True)


def _with_owners(address: str, rank: RankReport, hardware: Mapping[str, Hardware]) -> str:
    """Return the address, with the interfaces and nodes that have it.

    The rank's own node comes last, because a bridge often has the same address on every node.
    """
    bare = address.partition("%")[0]
    nodes = sorted(hardware, key=lambda node: node == rank.node)
    owners = [f"{name} of {node}" for node in nodes for name, own in hardware[node].addresses if own == bare]
    return fmt.printable(address) + (f" ({' or '.join(owners[:3])})" if owners else "")


def _settings(rank: RankReport, names: tuple[str, ...]) -> str:
    given = dict(rank.variables)
    return ", ".join(f"{n}={fmt.printable(given[n], 100)}" if n in given else f"{n} is not set" for n in names)
