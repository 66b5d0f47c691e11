"""`deixis serve`."""

import ipaddress
import socket
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from deixis.model.errors import DeixisError
from deixis.scripts.options import Json, Model, report


def serve(
    model: Model = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in, with no password.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name that browsers reach it by. Repeatable.")
    ] = None,
    field: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="A built field to show in the 3D viewer. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the web app and the HTTP API."""
    import uvicorn

    stdout = sys.stdout
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        listener = stack.enter_context(listen(host, port))  # first, so that a port in use costs no waiting
        address, port = listener.getsockname()[:2]
        from deixis.model import GroundedModel
        from deixis.scripts.web.app import create_app

        viewers = [_open_field(folder, address, stack) for folder in field or []]
        app = create_app(GroundedModel.from_pretrained(model), viewers, [host, *(allow_host or [])])
        bound = ipaddress.ip_address(address)
        if not bound.is_loopback:
            typer.echo(f"warning: anyone who can reach port {port} of this machine can use the model", err=True)
        shown = "localhost" if bound.is_unspecified else f"[{address}]" if bound.version == 6 else address
        url = f"http://{shown}:{port}"
        with redirect_stdout(stdout):
            report({"url": url, "fields": viewers}, as_json, [f"Open {url} in a browser. Ctrl-C stops the server."])
        stdout.flush()
        uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)).run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise DeixisError(f"cannot listen on {host}, port {port}: {cause}; see --host and --port") from None


def _open_field(folder: Path, host: str, stack: ExitStack) -> dict[str, str | int]:
    from deixis.model import LanguageField
    from deixis.scripts.viewer import open_viewer

    viewer = open_viewer(LanguageField.load(folder), host, 0)
    stack.callback(viewer.stop)
    return {"name": folder.resolve().name, "port": viewer.get_port()}
