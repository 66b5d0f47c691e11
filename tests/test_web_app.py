"""The page, in Chromium."""

import base64
import json
import shutil
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest
import serving
import torch
from helpers import picture
from playwright.sync_api import expect, sync_playwright
from serving import running
from test_input import IMAGES
from torchvision.ops import box_iou

from deixis.data.export import read_mask
from deixis.model import Region
from deixis.model.image import load_image
from deixis.model.nets.sam import to_mask

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
expect.set_options(timeout=60_000)

PAINT = """([path, width, height]) => {
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.fill(new Path2D(path), "evenodd");
  return [...context.getImageData(0, 0, width, height).data.filter((_, index) => index % 4 == 3)];
}"""

model = serving.model


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def host(model):
    with running(model) as host:
        yield host


class App:
    def __init__(self, page, host):
        self.page, self.requests, self.faults = page, [], []
        page.set_default_timeout(60_000)
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and self.faults.append(message.text))
        page.goto(f"http://{host}")
        page.wait_for_selector("[aria-selected=true]")

    def open(self, path):
        self.page.set_input_files("#file", path)
        expect(self.page.locator("#about")).to_contain_text(path.name)

    def draw(self, *points):
        """Through pixels of a 90 x 50 image."""
        frame = self.page.locator("#stage").bounding_box()
        for index, (x, y) in enumerate(points):
            self.page.mouse.move(frame["x"] + x / 90 * frame["width"], frame["y"] + y / 50 * frame["height"])
            if index == 0:
                self.page.mouse.down()
        self.page.mouse.up()

    def view(self, name):
        self.page.get_by_role("tab", name=name).click()

    def press(self, selector, text=None):
        """Click a button, or type into a box and press Enter. Gives the request, once it has been answered."""
        with self.page.expect_request(lambda request: "/v1/" in request.url) as sent:
            if text is None:
                self.page.click(selector)
            else:
                self.page.fill(selector, text)
                self.page.press(selector, "Enter")
        self.page.wait_for_selector(".busy", state="detached")
        return sent.value.post_data_json

    def painted(self, selector="#masks path"):
        paths = [one.get_attribute("d") for one in self.page.locator(selector).all()]
        return sorted((np.array(self.page.evaluate(PAINT, [path, 90, 50])) > 0).tobytes() for path in paths)

    def download(self):
        with self.page.expect_download() as download:
            self.page.click("#download")
        return json.loads(download.value.path().read_text())


@pytest.fixture
def app(browser, host, tmp_path):
    """With photo.png open."""
    with browser.new_context(viewport={"width": 1000, "height": 560}, reduced_motion="reduce") as context:
        app = App(context.new_page(), host)
        picture().save(tmp_path / "photo.png")
        app.open(tmp_path / "photo.png")
        yield app
    assert not app.faults
    assert all(one.url.removeprefix("blob:").startswith((f"http://{host}/", "data:")) for one in app.requests)


def masks_of(groundings):
    masks = [one.mask for grounding in groundings for one in grounding.instances]
    assert any(mask.any() and not mask.all() for mask in masks)
    return sorted(mask.tobytes() for mask in masks)


def test_each_kind_of_region_gives_the_librarys_masks(app, model):
    seen = []
    for tool, kind, points, expected in [
        ("pointer", "point", [(20, 30)], [20, 30]),
        ("pointer", "box", [(70, 40), (50, 30), (-1, 10)], [0, 10, 70, 40]),  # drawn backwards, and off the image
        ("scribble", "scribble", [(10, 10), (40, 25), (80, 5)], [(10, 10), (40, 25), (80, 5)]),
    ]:
        app.page.click(f"[data-tool={tool}]")
        app.draw(*points)
        (sent,) = app.press("#question", "What is <region>?")["regions"]
        np.testing.assert_allclose(sent[kind], expected, atol=0.3)
        region = Region.scribble(sent[kind]) if kind == "scribble" else getattr(Region, kind)(*sent[kind])
        reply = model.chat(picture(), "What is <region>?", [region], True)
        assert app.painted() == masks_of(reply.groundings) not in seen
        seen.append(app.painted())
        app.page.click("#restart")
        app.page.click("#clear")


def test_a_snapped_click_shows_the_librarys_outline(app, model):
    app.page.check("#snap")
    app.draw((20, 30))
    app.page.wait_for_selector(".snapped", state="attached")
    (sent,) = app.press("#describe")["regions"]
    click = Region.point(*sent["point"], snap=sent["snap"])
    logits = model.network.sam.outline(model.encode(picture()).sam, (90, 50), click)
    assert click.snap and app.painted(".snapped") == [to_mask(logits, (90, 50)).tobytes()]
    assert app.page.text_content(".answer") == f"@1 {model.describe(picture(), [click])[0]}"


def test_a_region_lasts_across_turns_and_phrases_have_their_masks_colours(app, model):
    page = app.page
    page.fill("#question", "What is")
    app.draw((10, 10), (60, 40))
    assert page.input_value("#question") == "What is @1 "
    first, second = app.press("#send"), app.press("#question", "And <seg> <i>its</i> colour?")
    assert len(first["regions"]) == 1 and second["regions"] == first["regions"]
    assert page.locator("#shapes rect").count() == 1 and second["history"][0][0] == "What is <region>"
    reply = model.chat(
        picture(), second["question"], [Region.box(*first["regions"][0]["box"])], True, history=second["history"]
    )
    assert page.locator(".answer").last.text_content() == reply.text and not page.locator("#turns :is(b, i)").count()
    marks, colours = page.locator(".turn:last-child mark"), set()
    assert marks.all_text_contents() == ["cup", "red dog"]
    for index, mark in enumerate(marks.all()):
        assert app.painted(f"#masks [data-index='{index}'] path") == sorted(
            one.mask.tobytes() for one in reply.groundings[index].instances
        )
        colour = page.locator(f"#masks [data-index='{index}'] path").first.evaluate("one => getComputedStyle(one).fill")
        assert mark.evaluate("one => getComputedStyle(one).boxShadow").startswith(colour)
        colours.add(colour)
    assert len(colours) == 2
    assert app.press("#question", "Is @1 near?")["regions"] == 2 * first["regions"]
    page.fill("#question", "And @7?")
    page.click("#send")
    expect(page.locator("#notice")).to_have_text("There is no region @7.")


def test_the_page_the_command_and_the_library_give_the_same_masks(app, model, command, tiny_release, tmp_path):
    app.view("Find")
    threshold = app.press("#phrases", "cup, red dog,")["threshold"]
    command(
        "ground", "photo.png", "cup", "red dog", "--threshold", threshold, "--model", tiny_release, "--out", "x.json"
    )
    coco, expected = app.download(), masks_of(model.ground(picture(), ["cup", "red dog"]))
    assert coco == json.loads((tmp_path / "x.json").read_text()) and app.painted() == expected
    assert sorted(read_mask(one["segmentation"], (90, 50)).tobytes() for one in coco["annotations"]) == expected


def test_recognising_outlining_everything_and_attention(app, model):
    page = app.page
    app.view("Attention")
    app.press("#explained", "Why?")
    words = [one.word for one in model.chat(picture(), "Why?", explain=True).attention]
    assert page.locator("#words button").all_text_contents() == words != [] and page.is_visible("#heat")
    app.view("Recognize")
    app.draw((10, 10), (60, 40))
    box = Region.box(*app.press("#recognize .primary")["region"]["box"])
    names = page.locator("#labels li").evaluate_all("rows => rows.map(row => row.firstChild.data)")
    assert names == [one.text for one in model.recognize(picture(), region=box)] and not page.is_visible("#heat")
    app.press("#everything")
    assert app.painted() == masks_of(model.ground_all(picture()))
    tags = [one.bounding_box() for one in page.locator("#tags span:visible").all()]
    corners = torch.tensor([[one["x"], one["y"], one["x"] + one["width"], one["y"] + one["height"]] for one in tags])
    assert len(tags) > 2 and not box_iou(corners, corners).triu(1).any()


def test_odd_images_open_as_the_library_reads_them_and_bad_ones_are_named(app, tmp_path):
    page = app.page
    app.draw((20, 30))
    for name, write in IMAGES.items():
        write(path := tmp_path / name)
        app.open(path)
        image, frame = load_image(path), page.locator("#stage").bounding_box()
        assert page.text_content("#about").endswith(f"{image.width} \N{MULTIPLICATION SIGN} {image.height}")
        assert min(frame["width"], frame["height"]) >= 24 and not page.locator(".chip").count()
        (tmp_path / "shown.jpg").write_bytes(base64.b64decode(page.get_attribute("#photo", "src").partition(",")[2]))
        shown = load_image(tmp_path / "shown.jpg")
        assert np.abs(np.asarray(shown, float) - np.asarray(image.resize(shown.size))).mean() < 8
    for content, cause in [
        (b"no picture", "cannot read the image"),
        (b"", "it is empty"),
        (bytes(2**25), "limit of 23 MiB"),
    ]:
        (path := tmp_path / "<b>.png").write_bytes(content)
        page.set_input_files("#file", path)
        expect(page.locator("#notice")).to_contain_text(cause)
        assert page.text_content("#notice").startswith("<b>.png: ") and "tall.png" in page.text_content("#about")


def test_the_field_view_frames_its_viewer(browser, model, serve):
    class Viewer(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<p>A kitchen</p>")

    fields = [{"name": "kitchen", "port": int(serve(Viewer).rpartition(":")[2])}]
    with running(model, fields=fields) as host, browser.new_context() as context:
        app = App(context.new_page(), host)
        app.view("3D field")
        expect(app.page.frame_locator("iframe").locator("p")).to_have_text("A kitchen")
