"""The daemon's HTTP routes. They are read-only and need no login, so they never show stacks or exception text."""

import asyncio
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from watchdog.daemon.api.commands import ANYBODY, Commands
from watchdog.daemon.api.http_server import HttpServer
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.tasks import REST_PER_WORK, spawn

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


class HttpRoutes(HttpServer):
    """Serves the health check, the metrics, the JSON API and the status page."""

    def __init__(self, commands: Commands, metric_registry: CollectorRegistry, is_healthy: Callable[[], bool]) -> None:
        self._commands, self._metric_registry, self._is_healthy = commands, metric_registry, is_healthy
        self._status: tuple[float, asyncio.Task[dict[str, Any]]] | None = None
        self._overview: asyncio.Task[tuple[float, bytes]] | None = None
        self._scraping, self._next_scrape_at = asyncio.Lock(), 0.0
        app = web.Application()
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/api/v1/status", self._api_status)
        app.router.add_get("/api/v1/incidents", self._api_incidents)
        app.router.add_get("/api/v1/overview", self._api_overview)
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
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        async with self._scraping:  # One scrape at a time, with a rest after it, so that the event loop keeps judging.
            await asyncio.sleep(self._next_scrape_at - time.monotonic())
            if request.transport is None:
                raise web.HTTPServiceUnavailable  # The client has disconnected.
            began = time.thread_time()
            body = encode(self._metric_registry)
            self._next_scrape_at = time.monotonic() + min((time.thread_time() - began) * REST_PER_WORK, 1)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def _api_status(self, request: web.Request) -> web.Response:
        if self._status is None or time.monotonic() - self._status[0] > _CACHE_S:
            self._status = (time.monotonic(), spawn(self._commands.status(ANYBODY)))
        return web.json_response(await asyncio.shield(self._status[1]))

    async def _api_incidents(self, request: web.Request) -> web.Response:
        return web.json_response(self._commands.incidents(ANYBODY))

    async def _api_overview(self, request: web.Request) -> web.Response:
        """Serve the cached overview. Concurrent requests share one task, which is replaced if it expires or fails."""
        task = self._overview
        if task is None or (task.done() and (task.exception() or time.monotonic() > task.result()[0])):
            task = self._overview = spawn(self._encode_overview())
        return await _serve((await asyncio.shield(task))[1], "application/json", request)

    async def _encode_overview(self) -> tuple[float, bytes]:
        """Return the time at which a new overview expires, and its JSON."""
        body = msgspec.json.encode(await self._commands.overview(ANYBODY))
        return time.monotonic() + _CACHE_S, body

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


async def _serve(body: bytes, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
