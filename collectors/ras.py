"""A client for RAS, NCCL's diagnostic service. A query can crash a rank, so only condemned jobs are queried."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Iterable

from collectors import ras_reports
from collectors.processes import Process, read_text
from collectors.traffic import socket_inodes
from watchdog.core.hardware import Absent, RasReport

_HANDSHAKE_S, _HANDSHAKES = 0.5, 4  # A running rank answers at once and a frozen one never, so retry soon.
_REPORT_S = 8.0  # NCCL itself gives up on silent ranks after 6 s.
FETCH_S = _HANDSHAKES * _HANDSHAKE_S + _REPORT_S  # The longest that `fetch` waits for answers.
_MAX_REPORT_BYTES = 16 << 20
_MAX_JSON_RANKS = 512  # JSON takes about 550 bytes for each rank of each communicator.
_LISTENING = "0A"


def own_listener(port: int, ranks: Iterable[Process]) -> tuple[str, int]:
    """Return the address at which these ranks listen for RAS queries.

    Raise `Absent` if no rank listens on the port. Raise it too if another process does: a user's jobs can share the
    port, and the query could then reach the wrong job.
    """
    ours = {inode for rank in ranks for inode in socket_inodes(rank.pid)}
    rows = [line.split() for name in ("tcp", "tcp6") for line in read_text(f"/proc/net/{name}").splitlines()[1:]]
    listeners = {int(row[9]): row[1][:-5] for row in rows if row[3] == _LISTENING and int(row[1][-4:], 16) == port}
    if not listeners.keys() & ours:
        raise Absent(f"no rank listens on port {port} in the daemon's network namespace; RAS needs NCCL 2.24")
    if listeners.keys() - ours:
        raise Absent(f"another job shares port {port}, and a query could crash it; give each its own NCCL_RAS_ADDR")
    words = min(listeners.values())
    packed = b"".join(struct.pack("=I", int(words[start : start + 8], 16)) for start in range(0, len(words), 8))
    family, loopback = (socket.AF_INET, "127.0.0.1") if len(packed) == 4 else (socket.AF_INET6, "::1")
    return socket.inet_ntop(family, packed) if any(packed) else loopback, port


async def fetch(address: tuple[str, int], world_size: int) -> bytes:
    """Request one report and return it unparsed. Raise OSError if none arrives."""
    reader, writer = await _connect(address)
    with contextlib.closing(writer):
        try:
            return await asyncio.wait_for(_read_report(reader, writer, world_size), _REPORT_S)
        except asyncio.TimeoutError:
            raise OSError(f"it gave no report within {_REPORT_S:.0f} s") from None


async def _read_report(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, world_size: int) -> bytes:
    """Request the report as JSON or, for a large job, as brief text that lists only the ranks that differ."""
    in_full = world_size <= _MAX_JSON_RANKS
    # NCCL before 2.28.7 does not know SET FORMAT, and sends the report as text.
    for command in (b"TIMEOUT 1\n", b"SET FORMAT json\n") if in_full else (b"TIMEOUT 1\n",):
        writer.write(command)
        await reader.readline()
    writer.write(b"VERBOSE STATUS\n" if in_full else b"STATUS\n")
    report = bytearray()
    while len(report) < _MAX_REPORT_BYTES and (data := await reader.read(1 << 16)):
        report += data
    return bytes(report)


async def _connect(address: tuple[str, int]) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect and complete the handshake. Retry, because one connection may reach a frozen rank and the next not."""
    for _ in range(_HANDSHAKES):
        reader, writer = await asyncio.open_connection(*address, flags=socket.AI_NUMERICHOST)
        with contextlib.ExitStack() as stack, contextlib.suppress(asyncio.TimeoutError):
            stack.callback(writer.close)
            writer.write(b"CLIENT PROTOCOL 2\n")
            if (await asyncio.wait_for(reader.readline(), _HANDSHAKE_S)).startswith(b"SERVER PROTOCOL"):
                stack.pop_all()
                return reader, writer
    raise OSError("no rank answered the handshake")


def parse(report: bytes) -> RasReport:
    text = report.decode(errors="replace").strip()
    try:
        return ras_reports.from_json(text) if text.startswith("{") else ras_reports.from_text(text)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return RasReport(failure="its report was cut short, or is of an unknown form")
