"""Encodes a large answer as JSON in chunks. One call of the encoder would hold the GIL throughout, in any thread."""

from collections.abc import AsyncIterator, Iterator

from msgspec.json import encode

from watchdog.daemon.base.low_priority import give_way

CHUNK_BYTES = 64 << 10
_DEPTH = 5  # Reaches each node of each job in the answer to `status`.


async def json_chunks(value: object, end: bytes = b"") -> AsyncIterator[bytes]:
    """Yield a value's JSON and then `end`, and give way after each chunk. The value must not change meanwhile."""
    chunk = bytearray()
    for piece in _pieces(value, _DEPTH):
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
            await give_way()
    if chunk or end:
        yield bytes(chunk + end)


def _pieces(value: object, depth: int) -> Iterator[bytes]:
    if depth and value and isinstance(value, list):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _pieces(item, depth - 1)
        yield b"]"
    elif depth and value and isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode({key: 0})[1:-2]  # A key that is a number needs quotes too.
            yield from _pieces(item, depth - 1)
        yield b"}"
    else:
        yield encode(value)
