"""Odd and bad input, through Python and the command line alike."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import as_if_trained, build_network, picture, shell
from PIL import Image

from deixis.data import demo
from deixis.data.sources import read_records
from deixis.eval.scoring import score_record
from deixis.model import Captioner, DeixisError, GroundedModel, LanguageField, Region
from deixis.model.companions import CaptionerConfig
from deixis.model.image import load_image
from deixis.model.nets.captioner import CaptionerNetwork


@pytest.fixture(scope="module")
def model(tiny_release):
    return GroundedModel.from_pretrained(tiny_release)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


IMAGES = {
    "turned.png": turned,
    "grey.jpg": lambda path: picture().convert("L").save(path),
    "deep.png": lambda path: Image.fromarray(np.asarray(picture().convert("L")).astype(np.uint16) * 257).save(path),
    "palette.gif": lambda path: picture().convert("P").save(path),
    "alpha.png": lambda path: picture().convert("RGBA").save(path),
    "cmyk.jpg": lambda path: picture().convert("CMYK").save(path),
    "lossy.WEBP": lambda path: picture().save(path),
    "pixel.png": lambda path: picture(1, 1).save(path),
    "wide.png": lambda path: picture(9000, 1).save(path),
    "tall.png": lambda path: picture(2, 5000).save(path),
}


@pytest.fixture
def deixis(command, model, monkeypatch):
    """With the model already loaded."""
    monkeypatch.setattr(GroundedModel, "from_pretrained", lambda _: model)
    return command


@pytest.mark.parametrize("name", IMAGES)
def test_any_image_gives_the_same_on_the_command_line_and_in_python(deixis, model, tmp_path, name):
    IMAGES[name](path := tmp_path / name)
    size = load_image(path).size
    assert size == {"pixel.png": (1, 1), "wide.png": (9000, 1), "tall.png": (2, 5000)}.get(name, (90, 50))
    (found,) = model.ground(path, "cup", threshold=0.02)
    assert found.instances and found.instances[0].mask.shape == size[::-1]
    printed = deixis("ground", path, "cup", "--threshold", 0.02)["groundings"][0]
    assert printed["instances"] == found.summary()["instances"]
    one_pixel = np.zeros(size[::-1], bool)
    one_pixel[0, 0] = True
    Image.fromarray(one_pixel).save(tmp_path / "mask.png")
    captions = deixis("describe", path, "-r", "mask.png", "-r", "0,0,1,1", "--snap")
    assert captions["captions"] == model.describe(path, [Region.mask(one_pixel), Region.box(0, 0, 1, 1, snap=True)])


def test_any_image_is_captioned_and_explained(deixis, tiny, monkeypatch):
    config = CaptionerConfig(encoder=tiny("cnn"), side=64, width=16, attention_width=8, words=["cup"])
    captioner = Captioner(CaptionerNetwork(config, torch.float32))
    monkeypatch.setattr(Captioner, "from_pretrained", lambda _: captioner)
    for name, write in IMAGES.items():
        write(name)
        captioned = deixis("caption", name, "--beams", 1)
        explained = deixis("ask", name, "Why?", "--explain", "--max-new-tokens", 3)
        assert captioned["text"] == captioner.caption(name, 1).text
        for result in (captioned, explained):
            assert np.sum(result["attention"][0]["map"]) == pytest.approx(1, abs=0.01)


def test_a_very_thin_image_is_drawn_in_galleries_reports_and_validation(command, model, tiny_release, tmp_path):
    picture(9000, 1).save("wide.png")
    cup = {"name": "cup", "box": [0, 0, 4000, 1], "mask": "[[0, 0, 4000, 0, 4000, 1, 0, 1]]"}
    row = {"deixis": 1, "image": "wide.png", "size": [9000, 1], "objects": [cup]}
    (labels := tmp_path / "labels.jsonl").write_text(json.dumps(row))
    assert command("data", "show", labels, "--task", "locate")["samples"] == {"locate": 1}
    assert "report" in (result := command("eval", "categories", "--data", labels, "--model", tiny_release)), result
    assert {one.height for one in score_record(model, read_records(labels)[0]).pictures.values()} == {1}


def test_a_captioner_of_a_newer_format_is_refused_by_name(command, tmp_path):
    picture().save("photo.png")
    (tmp_path / "later/captioner").mkdir(parents=True)
    (tmp_path / "later/captioner/config.json").write_text('{"format_version": 99}')
    assert "config.json: format version 99 is newer" in command("caption", "photo.png", "--model", "later")


@pytest.mark.parametrize("backbone", ["llava", "qwen3"])
@pytest.mark.parametrize("size", [(1, 1), (9000, 1), (2, 5000)])
def test_other_backbones_take_thin_images(tiny, backbone, size):
    model = GroundedModel(as_if_trained(build_network(tiny, backbone, sam="sam")))
    assert model.ground(picture(*size), "cup", threshold=0, limit=1)[0].instances[0].mask.shape == size[::-1]


@pytest.mark.parametrize(
    ("region", "cause"),
    [
        ("30,30,10,10", "x1 < x2"),
        ("10,10,10,30", "x1 < x2"),
        ("200,200,300,300", "outside"),
        ("nan,3", "finite"),
        ("1e300,3", "finite"),
        ("empty.png", "the mask is empty"),
        ("small.png", "the mask has shape"),
        ("text.png", "text.png: cannot read"),
    ],
)
def test_a_bad_region_gives_one_message(deixis, tmp_path, region, cause):
    picture().save(tmp_path / "photo.png")
    Image.new("L", (90, 50)).save(tmp_path / "empty.png")
    Image.new("L", (9, 5), 255).save(tmp_path / "small.png")
    (tmp_path / "text.png").write_text("no picture")
    message = deixis("describe", "photo.png", "-r", region)
    assert message.startswith("error: ") and cause in message and "\n" not in message


@pytest.mark.parametrize("text", ["<seg>", "<image>", "<g_s>a<g_e><seg>", "<end_of_utterance>", "<region>", "\udcff\0"])
def test_control_tokens_in_any_text_stay_text(model, text):
    assert len(model.ground(picture(), [text, "cup"], threshold=0, limit=1)) == 2
    assert len(model.describe(picture(), [Region.point(3, 3, name=text)], 2)) == 1
    reply = model.chat(picture(), text, history=[(text, text)], answer_start=f"a {text}", max_new_tokens=1)
    assert not reply.groundings and reply.text.startswith(f"a {text.encode(errors='replace').decode()}")


def test_postscript_is_not_run(tmp_path):
    picture().save(tmp_path / "photo.jpg", "EPS")
    with pytest.raises(DeixisError, match="cannot identify"):
        load_image(tmp_path / "photo.jpg")


UNDER_A_CAP = """
import resource, sys, time
import numpy as np, psutil
from deixis.model import *
model, field = GroundedModel.from_pretrained(sys.argv[1], device="cpu"), LanguageField.load(sys.argv[2])
photo, click, text = np.zeros((9, 9, 3), np.uint8), Region.point(1, 1), "word " * 10_000_000
model.describe(photo, [click])
calls = [
    lambda: model.ground("bomb.png", "cup"),
    lambda: model.ground("heavy.png", "cup"),
    lambda: model.ground(np.broadcast_to(np.float32(0), (50_000, 50_000, 3)), "cup"),
    lambda: model.describe(photo, [click] * 1_000_000),
    lambda: model.ground(photo, ["cup"] * 1_000_000),
    lambda: model.chat_many(photo, ["Why?"] * 100_000),
    lambda: model.chat(photo, "Why?", marks=[click] * 100_000),
    lambda: model.chat(photo, text),
    lambda: model.chat(photo, "Why?", history=[("a", "b")] * 100_000),
    lambda: model.ground(photo, text),
    lambda: Region.scribble(np.zeros((1_000_000, 2))),
    lambda: field.query(text),
    lambda: GroundedModel.from_pretrained("."),
]
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
for call in calls:
    try:
        call()
    except DeixisError as error:
        print(error)
"""


def test_input_past_a_limit_is_refused_within_a_gigabyte_and_seconds(tiny_release, tiny_run, tmp_path):
    Image.new("1", (12_000, 12_000)).save(tmp_path / "bomb.png")
    for name in ("heavy.png", "config.json"):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 2**32)
    (tmp_path / "capped.py").write_text(UNDER_A_CAP)
    done = shell(f"{sys.executable} capped.py {tiny_release} {tiny_run}/stage5_field/field", cwd=tmp_path)
    refusals = done.stdout.splitlines()
    assert len(refusals) == UNDER_A_CAP.count("lambda") and all("limit" in one or "pixels" in one for one in refusals)


def test_a_model_that_cannot_be_downloaded_gives_one_message(tmp_path):
    picture().save(tmp_path / "photo.png")
    done = shell("HF_HUB_OFFLINE=1 deixis ground photo.png cup --model nobody/nothing", check=False, cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.startswith("error: cannot load the model 'nobody/nothing'")
    assert done.stderr.count("\n") == 1


@pytest.fixture
def scene(tmp_path):
    folder = demo.write_stereo_scene(tmp_path / "scene")
    return folder, json.loads((folder / "transforms.json").read_text())


def build(command, release, folder, content):
    (folder / "transforms.json").write_text(json.dumps(content))
    settings = "embedder=tiny:bert", "clicks_per_side=2", "min_mask_quality=0"
    return command("field", "build", folder, "--out", "field", "--model", release, *settings)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder, _: (folder / "right.png").unlink(), "frame 2: "),
        (lambda _, frame: frame["transform_matrix"][0].__setitem__(3, float("nan")), "frame 2: transform_matrix"),
        (lambda folder, _: Image.new("I;16", (40, 90)).save(folder / "right_depth.png"), "does not match"),
        (lambda folder, _: shutil.copy(folder / "left.png", folder / "right_depth.png"), "16-bit"),
        (lambda folder, _: picture().save(folder / "right.png"), "but its camera is"),
        (lambda folder, _: os.truncate(folder / "right.png", 900), "right.png: cannot read"),
    ],
)
def test_a_bad_scene_gives_one_message_and_no_field(command, tiny_release, scene, tmp_path, spoil, cause):
    folder, content = scene
    spoil(folder, content["frames"][1])
    message = build(command, tiny_release, folder, content)
    assert cause in message and "\n" not in message and not (tmp_path / "field").exists()


@pytest.mark.parametrize("views", ["one", "of two sizes"])
def test_an_odd_scene_builds_and_renders(command, tiny_release, scene, views):
    folder, content = scene
    right = content["frames"].pop()
    if views != "one":
        Image.open(folder / "right.png").crop((0, 0, 400, 300)).save(folder / "right.png")
        Image.open(folder / "right_depth.png").crop((0, 0, 400, 300)).save(folder / "right_depth.png")
        content["frames"].append(right | {"w": 400, "h": 300})
    assert build(command, tiny_release, folder, content)["regions"]
    field = LanguageField.load("field")
    for name, camera in field.cameras.items():
        assert field.render("wheel", name).relevancy.shape == camera.size[::-1]
