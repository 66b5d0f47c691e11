"""Each parser, given damaged copies of the files that its own tests write, reads them or names the fault."""

import json
import os
import random
import re

import numpy as np
import pytest
import serving
import test_readers as readers
from eval_files import BOX, found, write, write_all
from helpers import picture
from hypothesis import given
from hypothesis import strategies as st

from deixis.data import demo
from deixis.data.export import write_mask
from deixis.data.nerfstudio import read_nerfstudio
from deixis.data.readers.native import write_native
from deixis.data.records import new_chat, new_exchange
from deixis.data.sources import read_records
from deixis.data.tasks import TASKS, SampleMaker, Sampling
from deixis.eval.evaluation import Evaluation
from deixis.model import DeixisError
from deixis.model.image import load_image
from deixis.model.markup import read_boxes, read_marks
from deixis.scripts.image_commands import _parse_region
from deixis.train.recipe import load_recipe

ROUNDS = int(os.environ.get("DEIXIS_FUZZ_ROUNDS", 150))
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2.5,
    10**30,
    1e308,
    float("nan"),
    "",
    " ",
    "x",
    "<region>",
    "²",
    [],
    [[]],
    [1],
    {},
    {"a": 1},
]
ODD_WORDS = ["", "-1", "0", "nan", "1e999", "9" * 30, "x", "<", "]", "\n", "²", "\0"]
WRITERS = {
    "coco": lambda folder: readers.test_coco_masks_in_every_form(folder, readers.RUNS),
    "lvis": readers.test_lvis_unlisted_is_not_absent,
    "refcoco": lambda folder: readers.test_refcoco(folder, "refs(unc).p"),
    "flickr30k": readers.test_flickr30k_entities,
    "visual genome": lambda folder: readers.test_visual_genome(folder, "id"),
    "llava": readers.test_llava_conversations,
    "grounded chat": readers.test_llava_grounding_chat,
    "ferret": readers.test_ferret_conversations,
    "vqa": readers.test_vqa_questions_join_their_answers_by_id,
    "yolo": lambda folder: readers.test_yolo(folder, ("data.yaml", "names: {0: cat, 1: dog}")),
    "cvat": readers.test_cvat,
    "label studio": readers.test_label_studio,
    "masks": lambda folder: readers.test_indexed_masks(folder, "P"),
    "class file": readers.test_a_class_file_renames_and_limits_negatives,
    "native": lambda folder: write_native_chat(folder),
}
folder, model = readers.folder, serving.model


def write_native_chat(folder):
    (record,) = read_records(readers.write(folder / "coco.json", readers.coco()))[:1]
    pointers = [{"kind": "any", "points": [], "object": 0}, {"kind": "box", "points": [1, 1, 9, 9], "object": None}]
    record["chats"].append(new_chat([new_exchange("<region> or <region>?", ["A ", ("dog", [0])], pointers)]))
    (folder / "coco.json").unlink()
    write_native([record], folder / "native.jsonl")
    readers.read_records(folder / "native.jsonl")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(content, rng):
    try:
        lines = content.decode().splitlines(keepends=True)
    except UnicodeDecodeError:
        at = rng.randrange(len(content))
        return content[:at] + rng.randbytes(1) + content[at + 1 :] * (rng.random() < 0.8)
    at = rng.randrange(len(lines))
    try:
        holder, key = rng.choice(list(places(value := [json.loads(lines[at])])))
    except ValueError:
        holder = None
    if holder is None or rng.random() < 0.25:
        words = re.split(r"(\w+)", lines[at])
        words[rng.randrange(len(words))] = rng.choice(ODD_WORDS)
        lines[at] = "".join(words)
    else:
        holder[key] = rng.choice(ODD)
        if holder is not value and rng.random() < 0.2:
            del holder[key]
        lines[at] = json.dumps(value[0]) + "\n"
    return "".join(lines).encode()


def rewrite(path, content):
    path.unlink()  # ext4 would wait for the disk to write over a file
    path.write_bytes(content)


def fuzz(files, read, rounds=ROUNDS):
    rng, refused, crashes = random.Random(0), 0, {}
    for _ in range(rounds):
        whole = (path := rng.choice(files)).read_bytes()
        rewrite(path, changed := damaged(whole, rng))
        try:
            read()
        except DeixisError:
            refused += 1
        except Exception as error:
            crashes[f"{type(error).__name__}: {error}"[:80]] = error, changed[:700]
        rewrite(path, whole)
    for error, changed in crashes.values():
        error.add_note(f"from {changed}")
    if crashes:
        raise ExceptionGroup("crashes", [error for error, _ in crashes.values()])
    assert refused


@pytest.mark.parametrize("layout", WRITERS)
def test_label_readers(folder, monkeypatch, layout):
    calls = []

    def noting(*arguments, **options):
        records = read_records(*arguments, **options)
        calls.append((arguments, options, {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}))
        return records

    monkeypatch.setattr(readers, "read_records", noting)
    WRITERS[layout](folder)
    arguments, options, contents = calls[-1]
    for path, content in contents.items():
        path.write_bytes(content)

    def read():
        # Whatever is accepted must also make samples.
        for record in read_records(*arguments, **options):
            SampleMaker(record, Sampling(dict.fromkeys(TASKS, 2), masks=9, flips=True), [0], 1).make()

    fuzz(sorted(path for path, content in contents.items() if path.suffix != ".jpg" and content), read)


def test_the_scene_reader(tmp_path):
    path = demo.write_stereo_scene(tmp_path / "scene") / "transforms.json"
    path.write_text(json.dumps(json.loads(path.read_text())))
    fuzz([path], lambda: read_nerfstudio(path))


def test_the_recipe_reader(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(json.dumps({"extends": "tiny"} | load_recipe("tiny").model_dump()))
    fuzz([path], lambda: load_recipe(str(path), ["ground.batch=3"], ["labels.json"]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif", ".gif", ".bmp"])
def test_the_image_reader(tmp_path, suffix):
    picture(8, 6).save(path := tmp_path / f"photo{suffix}")
    fuzz([path], lambda: load_image(path))


def test_the_reader_of_another_models_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"question_id": 1, "split": "val", "text": "The man [0, 0, 200, 667]."},
        {"question_id": 2, "instances": [found(BOX[11], score=0.5, phrase="man")]},
        {"question_id": 3, "bbox": [10, 10, 40, 40], "mask": [[10, 10, 50, 10, 50, 50]]},
    ]
    path = write(tmp_path / "answers.jsonl", rows)
    evaluation = Evaluation("res", write_all(tmp_path)["res"])
    assert evaluation.score_predictions([path]).result["unparsable"] <= 1
    fuzz([path], lambda: evaluation.score_predictions([path]), ROUNDS // 2)


REGIONS = [{"point": [4, 3], "snap": True}, {"scribble": [[1, 1], [5, 2]]}, {"mask": write_mask(np.eye(6, 8))}]
IMAGE = {"image": serving.encoded(picture(8, 6))}
SHOWN = [{"type": "image_url", "image_url": {"url": IMAGE["image"]}}, {"type": "text", "text": "<region>?"}]
FOUND = {"phrase": "cup", "span": [0, 3], "instances": [found(BOX[11], score=0.5, area=800)]}
REQUESTS = {
    "ask": IMAGE | {"question": "<region>?", "history": [["<region>", "A"]], "regions": REGIONS[1:], "temperature": 1},
    "ground": IMAGE | {"phrases": ["cup"], "threshold": 0.5, "tiles": True, "limit": 1},
    "recognize": IMAGE | {"region": {"box": [1, 1, 5, 5], "name": "cup"}, "top_k": 1},
    "outline": IMAGE | {"region": REGIONS[0]},
    "coco": {"results": [{"width": 100, "height": 60, "groundings": [FOUND], "captions": ["A"], "boxes": [BOX[11]]}]},
    "chat/completions": {"messages": [{"role": "user", "content": SHOWN}], "regions": REGIONS[:1], "max_tokens": 1},
}


@pytest.mark.parametrize("route", REQUESTS)
def test_the_servers_requests(model, tmp_path, route):
    def post():
        response = serving.send(host, f"/v1/{route}", path.read_bytes())
        assert response.status in (200, 400), response.read()
        answer = json.load(response, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
        if response.status == 400:
            raise DeixisError(answer["error"]["message"])

    path = write(tmp_path / "request.json", REQUESTS[route])
    with serving.running(model) as host:
        post()
        fuzz([path], post, ROUNDS // 2)


@given(st.text("[], 0129.-e\n²mark", max_size=40))
def test_markup_and_region_parsers_give_only_what_lies_in_the_image(text):
    boxes, rest = read_boxes(text, (90, 50))
    assert text.endswith(rest) and all(0 < x1 < x2 < 90 and 0 < y1 < y2 < 50 for x1, y1, x2, y2 in boxes)
    assert all(0 <= index < 3 for index, _ in read_marks(text, 3))
    try:
        x1, y1, x2, y2 = _parse_region(text, False).bounds((90, 50))
    except DeixisError:
        return
    assert 0 <= x1 <= x2 <= 90 and 0 <= y1 <= y2 <= 50
