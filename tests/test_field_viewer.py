"""Getting results out of a field: pictures, ply files and the viewer."""

import queue
import time

import msgspec
import numpy as np
import pytest
import torch
import viser
from helpers import mask_iou
from panels import PANELS, photograph, write_field, write_scene
from PIL import Image
from plyfile import PlyData
from websockets.sync.client import connect

from deixis.model import DeixisError, LanguageField
from deixis.model.field.ply import read_gaussians
from deixis.scripts import viewer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_field(write_scene(tmp_path_factory.mktemp("scene")), tmp_path_factory.mktemp("field"))


@pytest.fixture(scope="module")
def field(folder):
    return LanguageField.load(folder)


def on_apple(vertices):
    _, _, (x1, x2), (y1, y2), distance = PANELS[1]
    points = np.stack([vertices[axis] for axis in "xyz"], 1)
    return ((points > np.array([x1, y1, -distance]) - 0.03) & (points < np.array([x2, y2, -distance]) + 0.03)).all(1)


def test_a_headless_query_writes_a_heat_map_and_a_mask_for_a_chosen_view(command, folder):
    command("field", "query", folder, "an apple", "--view", "2.png", "--out", "heat.png", "--mask", "mask.png")
    truth, heat = photograph(0.3)[2] == 1, np.array(Image.open("heat.png").convert("L"))
    assert mask_iou(np.array(Image.open("mask.png")), truth) > 0.7
    assert heat[truth].mean() > 1.5 * heat[~truth].mean()


def test_a_scored_ply_is_in_the_inputs_coordinates(command, folder, field, tmp_path):
    result = command("field", "export", folder, "an apple")
    vertices = PlyData.read(result["ply"])["vertex"]
    apple = on_apple(vertices)
    assert mask_iou(vertices["matched"] > 0, apple) > 0.9
    assert vertices["relevancy"][apple].mean() > 0.8 > vertices["relevancy"][~apple].max()
    torch.testing.assert_close(vars(read_gaussians(tmp_path / result["ply"])), vars(field.gaussians))


def test_one_object_is_cut_out(command, folder):
    result = command("field", "export", folder, "an apple", "--match", 1, "--out", "apple.ply")
    vertices = PlyData.read("apple.ply")["vertex"]
    assert result["caption"] == "a red apple" and on_apple(vertices).all() and (vertices["red"] == 255).all()
    assert command("field", "export", folder, "--region", result["region"])["gaussians"] == len(vertices)
    assert "does not exist yet" in command("field", "export", folder, "--out", "apple.ply")
    assert "has 0 matches" in command("field", "export", folder, "a saxophone", "--match", 1)
    assert "needs a query" in command("field", "export", folder, "--match", 1)
    assert "regions are 0 to 2" in command("field", "export", folder, "--region", -1)


def test_a_ray_meets_the_nearest_thing(field):
    assert field.regions_along([0, 0, 0], [0.3, -0.25, -1.5]) == [2]
    assert field.regions_along([0, 0, 0], [0, 0, -1]) == [0]
    assert field.regions_along([0, 0, 0], [0, 0, 1]) == []


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_visitor_searches_and_clicks(field, monkeypatch):
    panels, panel_class = queue.Queue(), viewer.Panel
    monkeypatch.setattr(viewer, "Panel", lambda *arguments: panels.put(panel_class(*arguments)))
    marked_up = field.regions[2].model_copy(update={"captions_by_view": {"0.png": "a <b>blue</b> bicycle"}})
    monkeypatch.setattr(field, "regions", [*field.regions[:2], marked_up])
    server = viewer.open_viewer(field, "127.0.0.1", 0)
    address, protocol = f"ws://127.0.0.1:{server.get_port()}", f"viser-v{viser.__version__}"
    try:
        with connect(address, subprotocols=[protocol], max_size=None, max_queue=None, proxy=None) as browser:

            def send(kind, **content):
                browser.send(msgspec.msgpack.encode({"type": f"{kind}Message", **content}))

            def search(text, shown):
                send("GuiUpdate", uuid=panel.text._impl.uuid, updates={"value": text})
                eventually(lambda: panel.text.value == text)
                send("GuiFormSubmit", uuid=panel.form._impl.uuid)
                eventually(lambda: shown in panel.matches.content)

            lens = {"fov": 1.0, "near": 0.1, "far": 9.0, "image_height": 9, "image_width": 9}
            pose = {"wxyz": [1, 0, 0, 0], "position": [0, 0, 0], "look_at": [0, 0, 1], "up_direction": [0, -1, 0]}
            send("ViewerCamera", **lens, **pose)
            panel = panels.get(timeout=60)
            plain = panel.splats.rgbs.copy()
            search("an apple", "a red apple")
            brightness, apple = panel.splats.rgbs.astype(int).sum(1), (plain == (255, 0, 0)).all(1)
            assert np.median(brightness[apple]) > brightness[~apple].max()
            search("a saxophone", "No match")
            search("x" * 20_000, "limit")
            assert np.array_equal(panel.splats.rgbs, plain)

            # The viewer's origin is the first camera, at x = -0.3.
            ray = {"ray_origin": [0, 0, 0], "ray_direction": [0.6, -0.25, -1.5], "screen_pos": [[0.5, 0.5]]}
            send("ScenePointer", event_type="click", modifier=None, **ray)
            eventually(lambda: "a &lt;b&gt;blue&lt;/b&gt; bicycle (0.png)" in panel.captions.content)
    finally:
        server.stop()


def test_the_command_listens_on_loopback(command, folder, monkeypatch):
    monkeypatch.setattr(viser.ViserServer, "sleep_forever", lambda _: None)
    assert command("field", "view", folder, "--port", 0)["url"].startswith("http://127.0.0.1:")


def test_an_impossible_port_is_refused(field):
    with pytest.raises(DeixisError, match="a port is from"):
        viewer.open_viewer(field, "127.0.0.1", 70_000)
