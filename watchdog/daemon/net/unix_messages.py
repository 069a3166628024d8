"""What a hook or a command may say on the daemon's Unix socket: one JSON object a line."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from watchdog.core.samples import Error, Snapshot

Short = Annotated[str, Meta(max_length=1200)]


class Identity(Struct, frozen=True):
    name: Short = ""
    nickname: Short = ""
    scheduler: Short = ""
    host: Short = ""
    port: Short = ""
    rank: Annotated[int, Meta(ge=0, lt=2**62)] | None = None
    world_size: Annotated[int, Meta(ge=1, lt=2**62)] = 1
    settings: Annotated[dict[Short, Short], Meta(max_length=256)] = {}
    local_rank: Annotated[int, Meta(ge=0, lt=2**62)] | None = None
    local_size: Annotated[int, Meta(ge=1, lt=2**62)] = 1
    gpu_minors: Annotated[tuple[int, ...], Meta(max_length=256)] = ()
    variables: Annotated[dict[Short, Short], Meta(max_length=256)] = {}  # CUDA's and NCCL's.
    versions: Annotated[dict[Short, Short], Meta(max_length=16)] = {}
    run: Short = ""  # Of the mpirun or srun, where there is neither a name nor a rendezvous.
    scheduler_job: Short = ""  # Only for people: `scheduler` is what tells jobs apart.
    restarts_left: bool = False
    peers: Annotated[tuple[Short, ...], Meta(max_length=8)] = ()
    network: Annotated[int, Meta(ge=0, lt=2**62)] = 0  # The inode of its network namespace.
    in_pool: bool = False  # It is the worker of a process pool, and the only rank of its job.


class UnixMessage(Struct, frozen=True, tag_field="type"):
    pass


class Hello(UnixMessage, frozen=True, tag="hello"):
    protocol: int
    identity: Identity
    memory_fd: Annotated[int, Meta(ge=0, lt=2**31)]
    dump_signal: int = 0
    dump_fd: Annotated[int, Meta(ge=0, lt=2**31)] | None = None


class IdentityChanged(UnixMessage, frozen=True, tag="identity"):
    identity: Identity


class SnapshotTaken(UnixMessage, frozen=True, tag="snapshot"):
    snapshot: Snapshot
    thread_error: Error | None = None


class SocketTableOpened(UnixMessage, frozen=True, tag="socket_table"):
    """Comes with a sock_diag socket of the rank's network namespace."""


class Crashed(UnixMessage, frozen=True, tag="crash"):
    error: Error
    snapshot: Snapshot


class Aborted(UnixMessage, frozen=True, tag="abort"):
    reason: str
    restart: bool


class Command(UnixMessage, frozen=True, tag="command"):
    name: Short
    target: Short | None = None
    seconds: Annotated[float, Meta(ge=0, le=30 * 86400)] = 0
    reason: Short = ""


AnyMessage = Hello | IdentityChanged | SnapshotTaken | SocketTableOpened | Crashed | Aborted | Command
_DECODER = msgspec.json.Decoder(AnyMessage)


class Unreadable(Exception):
    pass


def decode(line: bytes) -> AnyMessage:
    try:
        decoded: AnyMessage = _DECODER.decode(line)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Unreadable(f"it sent a message that this daemon cannot read: {error}") from None
    return decoded
