"""The checkpoint that comes with Deixis, on photographs that it never saw, and the notes that it learned from."""

import json
from collections import Counter

import pytest
import skimage.data
from helpers import record_with

from deixis.data.synthesis.coco_notes import NOTES, CocoNotes
from deixis.eval.fingerprint import hash_checkpoint
from deixis.eval.overlap import box_ious
from deixis.model import GroundedModel, Region
from deixis.model.checkpoint import SHIPPED
from deixis.scripts.shipped_cases import PARAPHRASES


@pytest.fixture(scope="module")
def model():
    return GroundedModel.from_pretrained()


def test_it_is_small_and_its_card_is_about_these_weights():
    assert sum(path.stat().st_size for path in SHIPPED.iterdir() if path.is_file()) < 25e6
    assert f"checkpoint `{hash_checkpoint(SHIPPED)}`" in (SHIPPED / "README.md").read_text()


def test_it_finds_describes_and_outlines(model):
    photo, rocket = skimage.data.astronaut(), (354, 0, 471, 291)
    found, absent = model.ground(photo, ["rocket", "dog"])
    assert box_ious([found.instances[0].box], [rocket]).item() > 0.6 and not absent.instances
    (caption,) = model.describe(photo, [Region.box(*rocket)])
    assert len(caption.split()) >= 3 and "rocket" in caption
    reply = model.chat(photo, "Describe the image briefly.", grounded=True)
    assert any(one.instances for one in reply.groundings)


def test_no_note_has_a_paraphrase_that_scores_it():
    things = [thing for line in NOTES.read_text().splitlines() for thing in json.loads(line)["things"]]
    phrases = {thing.get(key, "").lower() for thing in things for key in ("name", "description", "expression")}
    assert len(things) > 10_000 and not phrases & set(PARAPHRASES.values())


def test_a_note_finds_its_objects_by_class_and_size(tmp_path):
    things = [
        {"name": "dog", "rank": 1, "description": "a small brown dog", "expression": "left dog"},
        {"name": "t-shirt", "box": [50, 0, 100, 50], "description": "a red t-shirt"},
    ]
    note = {"coco_id": 7, "things": things, "caption": "[A dog]{0} eyes [a shirt]{1}."}
    (tmp_path / "notes.jsonl").write_text(json.dumps(note))
    both = record_with(("dog", 0, 0, 9, 9), ("dog", 20, 0, 60, 50), coco_id=7)
    relabelled = record_with(("dog", 0, 0, 9, 9), coco_id=7)
    noted, passed_over = CocoNotes(tmp_path / "notes.jsonl").describe([both, relabelled], 0, Counter())
    small, large, shirt = noted["objects"]
    assert (small["expressions"], large["expressions"], list(shirt["box"])) == (["left dog"], [], [50, 0, 100, 30])
    assert [link["objects"] for link in noted["chats"][-1]["turns"][0]["links"]] == [[0], [2]]
    assert noted["model_labelled"] and noted["partial"] == ["t-shirt"] and not noted["absent"]
    assert not passed_over["chats"] and not passed_over["model_labelled"]
