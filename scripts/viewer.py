"""A field in the browser, through viser: a search box, and a click for a thing's captions."""

import socket
import sys
import threading
from contextlib import redirect_stdout
from html import escape

import numpy as np
import torch
import viser
from PIL import Image

from deixis.model.drawing import draw_heat
from deixis.model.errors import DeixisError
from deixis.model.field.language_field import LanguageField

_MAX_SPLATS = 1_000_000  # what a browser draws smoothly
_DISTANCE = 4  # from the first camera to the scene, in the viewer's units
_MAX_LISTED = 10
_MATCH_COLOUR, _PICK_COLOUR = (255, 176, 0), (0, 158, 255)


class _PrivateServer(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """viser lets any client open a public tunnel to the server. A user's scene stays on their machine."""


def open_viewer(field: LanguageField, host: str, port: int) -> viser.ViserServer:
    """Serve in the background until the server's `stop()`.

    If `port` is taken or 0, another is used; the server's `get_port()` tells which.
    """
    _require_address(host, port)
    stage = _Stage(field)
    with redirect_stdout(sys.stderr):
        server = _PrivateServer(host, port, "Deixis", verbose=False)
    server.gui.configure_theme(control_width="large", dark_mode=True, show_logo=False, show_share_button=False)
    camera = next(iter(field.cameras.values()))
    _, down, forward, _ = camera.pose[:3].T
    server.scene.set_up_direction(-np.mean([one.pose[:3, 1] for one in field.cameras.values()], 0) - 1e-3 * down)
    start = server.initial_camera
    start.position, start.look_at, start.up = np.zeros(3), _DISTANCE * forward, -down
    start.fov = 2 * float(np.arctan(camera.height / 2 / camera.fy))

    @server.on_client_connect
    def connect(client: viser.ClientHandle) -> None:
        Panel(stage, client)

    return server


class _Stage:
    """The field as all visitors get it. It is moved and scaled, as viser sends covariances in half precision."""

    def __init__(self, field: LanguageField) -> None:
        self.field, self.lock = field, threading.Lock()  # a tokenizer takes one caller at a time
        gaussians = field.gaussians
        self.shown = (gaussians.opacities * gaussians.scales.prod(1)).argsort(descending=True)[:_MAX_SPLATS]
        self.splats = gaussians[self.shown]
        self.origin = next(iter(field.cameras.values())).pose[:3, 3]
        self.zoom = _DISTANCE / float(np.median(np.linalg.norm(self.splats.means.numpy() - self.origin, axis=1)))
        axes = self.splats.axes() * self.zoom
        self.covariances = (axes @ axes.transpose(1, 2)).clamp(-6e4, 6e4).numpy()

    def placed(self, points: np.ndarray) -> np.ndarray:
        """World points in the viewer's frame."""
        return (points - self.origin) * self.zoom

    def heat(self, relevancy: torch.Tensor) -> np.ndarray:
        """Colours [splats, 3], as a heat map's picture has them."""
        strip = Image.fromarray((255 * self.splats.colours[None]).byte().numpy())
        heat = relevancy[self.shown][None].numpy()
        return np.asarray(draw_heat(strip, heat, np.zeros(heat.shape, bool)))[0] / 255


class Panel:
    """One visitor's search box and colours, which no other visitor sees."""

    def __init__(self, stage: _Stage, client: viser.ClientHandle) -> None:
        self._stage, self._client = stage, client
        self._boxes: dict[str, list[viser.BoxHandle]] = {}
        with client.gui.add_form(None) as self.form:
            self.text = client.gui.add_text("Search", "", hint="A name, a description or a use. Enter searches.")
            client.gui.add_button("Search").on_click(lambda _: self.form.submit())
        self.matches, self.captions = client.gui.add_html(""), client.gui.add_html(_html("Click a thing.", []))
        self.splats = client.scene.add_gaussian_splats(
            "/scene",
            stage.placed(stage.splats.means.numpy()),
            stage.covariances,
            stage.splats.colours.numpy(),
            stage.splats.opacities[:, None].numpy(),
        )
        self.form.on_submit(lambda _: self._search())
        client.scene.on_click()(self._pick)

    def _search(self) -> None:
        stage, text = self._stage, self.text.value
        with stage.lock:
            matches, colours, title = [], stage.splats.colours.numpy(), ""
            try:
                if text.strip():
                    matches, colours = stage.field.query(text), stage.heat(stage.field.select(text)[0])
                    title = f"Matches: {len(matches)}" if matches else "No match"
            except DeixisError as error:
                title = str(error)
            self.splats.rgbs = colours
            self._outline("matches", [one.region for one in matches[:_MAX_LISTED]], _MATCH_COLOUR)
            lines = [f"{one.caption} ({one.score:.2f}, region {one.region})" for one in matches[:_MAX_LISTED]]
            self.matches.content = _html(title, lines)

    def _pick(self, click: viser.SceneClickEvent) -> None:
        stage = self._stage
        with stage.lock:
            met = stage.field.regions_along(np.array(click.ray_origin) / stage.zoom + stage.origin, click.ray_direction)
            self._outline("picked", met, _PICK_COLOUR)
            parts = [
                _html(f"Region {index}", [f"{text} ({view})" for view, text in region.captions_by_view.items()])
                for index in met
                for region in [stage.field.regions[index]]
            ]
            self.captions.content = "".join(parts) or _html("Nothing was captioned here.", [])

    def _outline(self, group: str, regions: list[int], colour: tuple[int, int, int]) -> None:
        for box in self._boxes.get(group, []):
            box.remove()
        corners = [self._stage.placed(np.array(self._stage.field.extent(index)[1])) for index in regions]
        self._boxes[group] = [
            self._client.scene.add_box(f"/{group}{at}", colour, high - low, wireframe=True, position=(low + high) / 2)
            for at, (low, high) in enumerate(corners)
        ]


def _html(title: str, lines: list[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f'<div style="padding: 0 1em; font-size: 0.85em"><b>{escape(title)}</b><ul>{items}</ul></div>'


def _require_address(host: str, port: int) -> None:
    """viser would wait for ever on an address that it cannot bind."""
    if not 0 <= port <= 65535:
        raise DeixisError(f"a port is from 0 to 65535, not {port}")
    try:
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, TypeError) as error:
        raise DeixisError(f"cannot listen on {host!r}: {error}") from None
