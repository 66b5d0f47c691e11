"""Folders of images, and results in other programs' forms."""

import json
from pathlib import Path

import numpy as np
import pytest
import serving
import supervision
from filelock import FileLock
from helpers import picture
from PIL import Image
from pycocotools.coco import COCO
from serving import assert_same_groundings
from test_input import turned

from deixis.data.export import read_groundings, to_supervision
from deixis.data.sources import read_records
from deixis.model import GroundedModel, Grounding, Region

NAMES = ["a.png", "b.JPG", "inner/a.png", "turned.png"]

model = serving.model


@pytest.fixture
def deixis(command, model, tiny_release, monkeypatch):
    """In a folder that holds photos/."""
    monkeypatch.setenv("DEIXIS_MODEL", str(tiny_release))
    monkeypatch.setattr(GroundedModel, "from_pretrained", lambda _: model)
    for seed, name in enumerate([*NAMES, ".thumbnails/a.png"]):
        (path := Path("photos", name)).parent.mkdir(exist_ok=True, parents=True)
        picture(80 + seed, seed=seed).save(path)
    turned("photos/turned.png")
    return command


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_a_folder_gives_the_librarys_results_in_both_forms(deixis, model):
    assert deixis("ground", "photos", "cup", "red dog")["results"] == "out/photos-ground.jsonl"
    assert deixis("ground", "photos", "cup", "red dog", "--out", "out/photos-ground.json")["resumed"] == 4
    coco, rows = COCO("out/photos-ground.json"), lines("out/photos-ground.jsonl")
    assert [row["file_name"] for row in rows] == [one["file_name"] for one in coco.dataset["images"]] == NAMES
    records = read_records(Path("out/photos-ground.json"), Path("photos"))
    for number, (row, record) in enumerate(zip(rows, records, strict=True), start=1):
        expected = model.ground(f"photos/{row['file_name']}", ["cup", "red dog"])
        assert_same_groundings(read_groundings(row), expected)
        detections, notes = to_supervision(expected), coco.imgToAnns[number]
        names = [coco.cats[one["category_id"]]["name"] for one in notes]
        assert list(detections["class_name"]) == names == [one["name"] for one in record["objects"]]
        assert np.array_equal(detections.mask, [coco.annToMask(one) for one in notes])
        np.testing.assert_allclose(
            detections.xyxy, supervision.xywh_to_xyxy(np.array([one["bbox"] for one in notes])), atol=0.06
        )
        np.testing.assert_allclose(detections.confidence, [one["score"] for one in notes], atol=1e-4)
    assert len(to_supervision([Grounding("cat", (0, 3), [])])) == 0


def test_captions_labels_and_everything(deixis, model):
    box, photo = Region.box(5, 5, 60, 40), "photos/a.png"
    deixis("describe", "photos", "-r", "5,5,60,40", "--out", "regions.json")
    note = lines("regions.json")[0]["annotations"][0]
    assert (note["bbox"], [note["caption"]]) == ([5, 5, 55, 35], model.describe(photo, [box]))
    deixis("describe", photo, "--out", "whole.json")
    assert [one["caption"] for one in lines("whole.json")[0]["annotations"]] == deixis("describe", photo)["captions"]

    labels = [one.summary() for one in model.recognize(photo, 3, box)]
    assert deixis("recognize", photo, "-r", "5,5,60,40", "--top-k", 3)["labels"] == labels
    deixis("recognize", "photos", "-r", "5,5,60,40", "--top-k", 3, "--out", "labels.json")
    (coco,) = lines("labels.json")
    named = [coco["categories"][one["category_id"] - 1]["name"] for one in coco["images"][0]["labels"]]
    assert named == [one["text"] for one in labels]

    everything = model.ground_all(photo, 2)
    assert_same_groundings(
        read_groundings(lines(deixis("ground", "photos", "--all", "--top-k", 2)["results"])[0]), everything
    )
    printed = deixis("ground", photo, "--all", "--top-k", 2)["groundings"]
    assert printed == json.loads(json.dumps([one.summary() for one in everything]))


def test_an_explained_answer_gets_a_second_picture(deixis, model):
    result = deixis("ask", "photos/a.png", "Why?", "--grounded", "--explain", "--out", "here/why.png")
    assert result["attention"] == model.chat("photos/a.png", "Why?", grounded=True, explain=True).summary()["attention"]
    assert (
        result["attention_picture"] == "here/why-attention.jpg" and Image.open(result["attention_picture"]).width > 900
    )


def test_a_stopped_run_resumes_and_takes_only_new_and_changed_images(deixis, model, monkeypatch):
    deixis("ground", "photos", "cup", "--out", "unbroken.jsonl")
    calls, ground = [], model.ground

    def counted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == 3:
            raise OSError("stopped")
        return ground(*arguments, **options)

    monkeypatch.setattr(model, "ground", counted)
    again = ("ground", "photos", "cup", "--out", "cups.jsonl")
    assert deixis(*again) == "error: stopped" and not Path("cups.jsonl").exists()
    with Path("cups.deixis-journal").open("a") as journal:
        journal.write('{"key": "inner/a.png", "sta')
    assert deixis(*again)["resumed"] == 2 and len(calls) == 5
    assert Path("cups.jsonl").read_bytes() == Path("unbroken.jsonl").read_bytes()
    picture(33).save("photos/a.png")
    Path("photos/b.JPG").rename("photos/c.jpg")
    assert deixis(*again)["resumed"] == 2 and len(calls) == 7
    assert [(row["file_name"], row["width"]) for row in lines("cups.jsonl")[:2]] == [("a.png", 33), ("c.jpg", 81)]


def test_bad_images_are_named_and_left_out(deixis):
    Path("photos/bad.png").write_text("no picture")
    result = deixis("describe", "photos", "-r", "80.5,5")
    assert [row["file_name"] for row in lines(result["results"])] == NAMES[1:]
    outside, unreadable = result["problems"]
    assert outside.startswith("photos/a.png: the point") and unreadable.startswith("photos/bad.png: cannot read")


def test_files_and_settings_are_not_mixed_up(deixis, tiny_run):
    def ground(*arguments):
        return deixis("ground", "photos/a.png", *arguments, "--out", "cups.json")

    assert "from 0 to 1" in ground("cup", "--threshold", 7) and ground("cup")["images"] == 1
    assert "different phrases" in ground("dog") and "different threshold" in ground("cup", "--threshold", 0.5)
    assert "different model" in ground("cup", "--model", tiny_run / "stage2_ground/model")
    with FileLock(".cups.deixis-journal.lock"):
        assert "another command" in ground("cup")
    Path("cups.json").write_text("mine")
    assert "has been changed" in ground("cup")
    Path("cups.deixis-journal").unlink()
    assert "already exists" in ground("cup") and Path("cups.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("ground photos", "either phrases or --all"),
        ("ground photos cup --all", "either phrases or --all"),
        ("ground photos cup --out x.png", "ends in .jsonl"),
        ("ground lost.png cup --out x.json", "lost.png: cannot read the image"),
        ("recognize empty", "empty: it holds no image"),
    ],
)
def test_a_mistake_gives_one_message(deixis, arguments, cause):
    Path("empty").mkdir()
    message = deixis(*arguments.split())
    assert message.startswith("error: ") and cause in message and not list(Path().rglob("*journal"))
