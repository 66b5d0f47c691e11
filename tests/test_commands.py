import json
import shutil
import sys

import numpy as np
import pytest
from eval_files import write_all
from helpers import picture, shell
from PIL import Image

from deixis.model import GroundedModel, LanguageField, Region, checkpoint, companions
from deixis.scripts.page import Figure, Section, write_page


@pytest.fixture
def deixis(command, tiny_release, monkeypatch):
    """In a folder that holds photo.png, with the tiny release as the model."""
    monkeypatch.setenv("DEIXIS_MODEL", str(tiny_release))
    picture().save("photo.png")
    return command


@pytest.fixture
def model(tiny_release):
    return GroundedModel.from_pretrained(tiny_release)


def test_ground_equals_the_library_and_keeps_earlier_pictures(deixis, model):
    first, second = (deixis("ground", "photo.png", "cup", "red dog", "--threshold", 0) for _ in range(2))
    expected = model.ground("photo.png", ["cup", "red dog"], threshold=0)
    assert expected[0].instances and first["groundings"] == json.loads(json.dumps([one.summary() for one in expected]))
    assert first["picture"] != second["picture"] and Image.open(first["picture"]).size == (90, 50)


def test_describe_takes_every_kind_of_region(deixis, model):
    mask = np.tri(50, 90, dtype=bool)
    Image.fromarray(mask).save("mask.png")
    texts = ["10.5,20", "5, 5, 60, 40", "1,1 30,20 60,5", "mask.png"]
    regions = [
        Region.point(10.5, 20),
        Region.box(5, 5, 60, 40),
        Region.scribble([[1, 1], [30, 20], [60, 5]]),
        Region.mask(mask),
    ]
    assert deixis("describe", "photo.png", *(f"--region={text}" for text in texts))["captions"] == model.describe(
        "photo.png", regions
    )
    assert len(deixis("describe", "photo.png")["captions"]) == 1


def test_ask_equals_the_library(deixis, model):
    result = deixis("ask", "photo.png", "What is <region>?", "-r", "10,20", "--snap", "--mark", "50,20", "--grounded")
    reply = model.chat(
        "photo.png", "What is <region>?", [Region.point(10, 20, snap=True)], True, marks=[Region.point(50, 20)]
    )
    assert result["text"] == reply.text


def test_a_field_is_built_moved_and_queried(deixis, tiny_run):
    settings = ["embedder=tiny:bert", "clicks_per_side=3", "min_mask_quality=0"]
    assert deixis("field", "build", tiny_run / "data/stereo", "--out", "built", *settings)["regions"] > 0
    field = LanguageField.load(shutil.move("built", "moved"))
    caption = field.regions[0].caption
    result = deixis("field", "query", "moved", caption, "--view", "right.png", "--mask", "mask.png")
    assert [match["caption"] for match in result["matches"]] == [match.caption for match in field.query(caption)] != []
    assert np.array_equal(Image.open("mask.png"), field.render(caption, "right.png").mask)


def test_without_a_model_each_command_takes_the_shipped_one(deixis, tiny_release, tiny_run, tmp_path, monkeypatch):
    monkeypatch.delenv("DEIXIS_MODEL")
    shipped = shutil.copytree(tiny_release, tmp_path / "package/shipped")
    for module in (checkpoint, companions):
        monkeypatch.setattr(module, "SHIPPED", shipped)
    (shipped / "weights-00000.safetensors").write_text("so that loading it names it")
    for arguments in [
        "ask photo.png Why?",
        "ground photo.png cup",
        "ground photo.png cup --out cups.json",
        "describe photo.png",
        "recognize photo.png",
        "caption photo.png",
        "serve --port 0",
        f"eval rec --data {write_all(tmp_path / 'benchmarks')['rec']}",
        f"field build {tiny_run}/data/stereo --out field embedder=tiny:bert",
    ]:
        assert deixis(*arguments.split()).startswith(f"error: {shipped}"), arguments


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("ground lost.png cup", "lost.png: cannot read the image"),
        ("ground photo.png cup --model .", "not a checkpoint"),
        ("ground photo.png cup --out photo.png", "would overwrite the image"),
        ("describe photo.png -r 1,2,3", "region '1,2,3': write X,Y"),
        ("describe photo.png -r 500,2", "outside the 90 x 50 image"),
        ("ask photo.png what -r 5,2", "0 <region> placeholders"),
        ("release . --out there", "not a run"),
        ("field query . cup", "field.json: No such file"),
    ],
)
def test_a_mistake_gives_one_message(deixis, arguments, cause):
    message = deixis(*arguments.split())
    assert message.startswith("error: ") and cause in message and "\n" not in message


def test_help_imports_nothing_heavy():
    program = "import sys, deixis.scripts.cli; print({'torch', 'numpy'} & set(sys.modules))"
    assert shell(f'{sys.executable} -c "{program}"').stdout.strip() == "set()"


def test_text_in_a_page_is_escaped(tmp_path):
    write_page(tmp_path / "page.html", "<b>", [Section("<b>", "<b>", [Figure(picture(), '"><b>')], [["<b>"]])])
    assert "<b>" not in (tmp_path / "page.html").read_text()
