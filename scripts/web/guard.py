"""What every request passes first. A loopback server is in reach of each page that its user's browser opens."""

import ipaddress
import json
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_REQUEST_BYTES = 32 * 2**20
_MAX_VALUES = 200_000  # in its JSON: two bytes of it can take a kilobyte to parse and refuse
MAX_REQUESTS_AT_ONCE = 32  # each holds its image while it waits for the model


def error_json(message: str, status: int) -> str:
    """In OpenAI's form, so that its clients show the message."""
    return json.dumps(
        {"error": {"message": message, "type": "server_error" if status >= 500 else "invalid_request_error"}}
    )


def refusal(message: str, status: int) -> Response:
    return Response(error_json(message, status), status, media_type="application/json")


class Guard:
    def __init__(self, app: ASGIApp, names: Sequence[str], viewer_ports: Sequence[int]) -> None:
        """`names` are the host names that the server may be reached by, besides localhost."""
        self.app, self._names, self._running = app, {"localhost", *map(str.lower, names)}, 0
        frames = " ".join(f"http://*:{port}" for port in viewer_ports) or "'none'"
        self._headers = {
            "content-security-policy": f"default-src 'self'; img-src 'self' data:; frame-src {frames}; "
            "frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
            "x-content-type-options": "nosniff",
            "cross-origin-resource-policy": "same-origin",
            "cache-control": "no-cache",
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        posts = scope["method"] == "POST"
        if refused := self._check(Headers(scope=scope), posts):
            return await refused(scope, receive, send_with_headers)
        self._running += posts
        try:
            await self.app(scope, _counting_values(receive), send_with_headers)
        finally:
            self._running -= posts

    def _check(self, headers: Headers, posts: bool) -> Response | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # A page can rebind its own host name to this machine, but not an address.
        name = _host_name(f"//{host}")
        if name not in self._names and not _is_address(name):
            return refusal(f"this server is not known as {name!r}; start it with --allow-host to add a name", 403)
        # A proxy may replace Host, so an allowed name also counts. Localhost does not: its other ports are other sites.
        if origin and origin.partition("//")[2] != host and not self._is_public_name(_host_name(origin)):
            return refusal("pages of other sites may not call this server", 403)
        if not posts:
            return None
        # A browser sends this type to another site only with that site's consent, which is never given.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            return refusal("send JSON, with Content-Type: application/json", 415)
        if not (length := headers.get("content-length", "")).isdecimal() or "transfer-encoding" in headers:
            return refusal("a request needs a Content-Length", 411)
        if int(length) > MAX_REQUEST_BYTES:
            return refusal(f"the request's {int(length):,} bytes are more than the limit of {MAX_REQUEST_BYTES:,}", 413)
        if self._running >= MAX_REQUESTS_AT_ONCE:
            return refusal("the server is busy; try again shortly", 503)
        return None

    def _is_public_name(self, name: str) -> bool:
        return name in self._names and name != "localhost" and not _is_address(name)


def _counting_values(receive: Receive) -> Receive:
    values = 0

    async def counted() -> Message:
        nonlocal values
        message = await receive()
        values += sum(map(message.get("body", b"").count, b",[{"))  # base64 has none of these
        if values > _MAX_VALUES:
            raise HTTPException(413, f"the request has more values than the limit of {_MAX_VALUES:,}")
        return message

    return counted


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
