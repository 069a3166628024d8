"""The daemon's HTTP routes. They are read-only and need no login, so they never show stacks or exception text."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from watchdog.daemon.api.commands import ANYBODY, Commands
from watchdog.daemon.api.http_server import HttpServer
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.json_chunks import CHUNK_BYTES, json_chunks
from watchdog.daemon.base.low_priority import SharedCall, give_way
from watchdog.daemon.base.tasks import spawn

_CACHE_S = 0.5  # Each status costs a roll call, so anonymous clients must not trigger one with every request.
_LONGEST_SEARCH = 200
_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    " require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
Scrape = Callable[[str], Awaitable[tuple[bytes, str]]]  # From the `Accept` header to the metrics and their type.


class _CachedJson:
    """An answer that concurrent requests share, and that is kept for a moment unless it has failed."""

    def __init__(self, read: Callable[[], Awaitable[object]]) -> None:
        self._read = read
        self._task: asyncio.Task[list[bytes]] | None = None

    async def serve(self, request: web.Request) -> web.Response:
        self._task = self._task or spawn(self._encode())
        return _json_response(await asyncio.shield(self._task))

    async def _encode(self) -> list[bytes]:
        kept_s = 0.0
        try:
            chunks, kept_s = await _encoded(self._read), _CACHE_S
            return chunks
        finally:
            asyncio.get_running_loop().call_later(kept_s, setattr, self, "_task", None)


class HttpRoutes(HttpServer):
    """Serves the health check, the metrics, the JSON API and the status page."""

    def __init__(self, commands: Commands, scrape: Scrape, is_healthy: Callable[[], bool]) -> None:
        self._commands, self._scrape, self._is_healthy = commands, scrape, is_healthy
        self._incidents = SharedCall(partial(_encoded, partial(commands.incidents, ANYBODY)))
        app = web.Application()
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/api/v1/status", _CachedJson(partial(commands.status, ANYBODY)).serve)
        app.router.add_get("/api/v1/incidents", self._api_incidents)
        app.router.add_get("/api/v1/overview", _CachedJson(partial(commands.overview, ANYBODY)).serve)
        app.router.add_get("/api/v1/node", self._api_node)
        app.router.add_get("/api/v1/history", self._api_history)
        app.router.add_get("/api/v1/incident", self._api_incident)
        # Read the files now, or after an upgrade this daemon would serve a new page that does not match its routes.
        for file in _PAGE.iterdir():
            if file.suffix in _TYPES:
                path = "/" if file.name == "index.html" else f"/page/{file.name}"
                app.router.add_get(path, partial(_serve, file.read_bytes(), _TYPES[file.suffix]))
        super().__init__(app)

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n") if self._is_healthy() else web.Response(status=503, text="not judging\n")

    async def _metrics(self, request: web.Request) -> web.Response:
        body, content_type = await self._scrape(request.headers.get("Accept", ""))
        chunks = [memoryview(body)[start : start + CHUNK_BYTES] for start in range(0, len(body), CHUNK_BYTES)]
        return _response(chunks, {"Content-Type": content_type})

    async def _api_incidents(self, request: web.Request) -> web.Response:
        return _json_response(await self._incidents.result())

    async def _api_node(self, request: web.Request) -> web.Response:
        if not {"job", "name"} <= request.query.keys():
            raise web.HTTPBadRequest(text="give ?job=ID&name=NODE; api/v1/overview lists both\n")
        try:
            found = await self._commands.node(request.query["job"], request.query["name"])
        except RequestError as error:
            raise web.HTTPNotFound(text=f"{error}\n") from None
        return await _serve(msgspec.json.encode(found), "application/json", request)

    async def _api_history(self, request: web.Request) -> web.Response:
        page, find = request.query.get("page", "1"), request.query.get("find", "")
        if not re.fullmatch(r"[1-9][0-9]{0,8}", page):
            raise web.HTTPBadRequest(text="page must be a number, from 1 for the latest incidents\n")
        if len(find) > _LONGEST_SEARCH:
            raise web.HTTPBadRequest(text=f"find may have at most {_LONGEST_SEARCH} characters\n")
        found = await self._commands.incident_list.page(ANYBODY, int(page), find)
        return await _serve(msgspec.json.encode(found), "application/json", request)

    async def _api_incident(self, request: web.Request) -> web.Response:
        if not (wanted := request.query.get("id")):
            raise web.HTTPBadRequest(text="give ?id=ID; api/v1/history lists the incidents\n")
        try:
            found = await self._commands.incident_list.one(ANYBODY, wanted)
        except RequestError as error:
            raise web.HTTPNotFound(text=f"{error}\n", headers=_HEADERS) from None
        return await _serve(msgspec.json.encode(found), "application/json", request)


async def _encoded(read: Callable[[], Awaitable[object]]) -> list[bytes]:
    return [chunk async for chunk in json_chunks(await read())]


def _json_response(chunks: list[bytes]) -> web.Response:
    return _response(chunks, _HEADERS | {"Content-Type": "application/json; charset=utf-8"})


def _response(chunks: Sequence[bytes | memoryview], headers: dict[str, str]) -> web.Response:
    """Return a response that is written a chunk at a time. aiohttp would copy a whole body for each client at once."""

    async def body() -> AsyncIterator[bytes]:
        for chunk in chunks:
            await give_way()
            yield bytes(chunk)

    return web.Response(body=body(), headers=headers | {"Content-Length": str(sum(map(len, chunks)))})


async def _serve(body: bytes, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
