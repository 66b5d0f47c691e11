import json
import re
from collections import Counter
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from helpers import mask_iou, picture, record_with
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from deixis.data.masks import decode_mask
from deixis.data.sources import read_records
from deixis.data.synthesis.captions import link_caption
from deixis.data.synthesis.crop_method import crop_for_captioning
from deixis.data.synthesis.expressions import unique_expressions
from deixis.data.synthesis.journal import Journal
from deixis.data.synthesis.llm_chat import Rejected, read_reply
from deixis.data.synthesis.templated import NameLikeness, synthesize
from deixis.data.synthesis.words import counted
from deixis.model import GroundedModel

CUPS = [("cup", 0, 20, 15, 35), ("cup", 40, 20, 55, 35), ("cup", 80, 20, 95, 35)]


def made(record, kind, likeness=None):
    (record,) = synthesize([record], [kind], 9, 0, Counter(), likeness)
    return [
        (turn["question"], turn["answer"], [link["objects"] for link in turn["links"]])
        for chat in record["chats"]
        for turn in chat["turns"]
    ]


def test_expressions_for_three_cups():
    found = unique_expressions(record_with(*CUPS))
    assert (
        "the leftmost of the three cups" in found[0]
        and "the cup in the middle" in found[1]
        and "the rightmost cup" in found[2]
    )
    assert not unique_expressions(record_with(*CUPS, partial=["cup"]))
    assert not unique_expressions(record_with(CUPS[0], ("cup", 2, 21, 17, 36)))


@given(
    st.lists(
        st.tuples(st.integers(0, 70), st.integers(0, 35), st.integers(1, 30), st.integers(1, 25)),
        min_size=1,
        max_size=5,
    )
)
def test_an_expression_fits_its_object_and_no_other(shapes):
    boxes = np.array([(x, y, x + w, y + h) for x, y, w, h in shapes])
    x, y, area = boxes[:, ::2].sum(1), boxes[:, 1::2].sum(1), (boxes[:, 2:] - boxes[:, :2]).prod(1)
    meanings = {
        "left": -x,
        "right": x,
        "upper|top": -y,
        "lowe": y,
        "large": area,
        "small": -area,
        "middle": -abs(x - np.median(x)),
        "": 0 * x,
    }
    for index, texts in unique_expressions(record_with(*(("cup", *box) for box in boxes))).items():
        for text in texts:
            fit = next(values for words, values in meanings.items() if re.search(words, text))
            assert np.flatnonzero(fit == fit.max()).tolist() == [index]


def test_counts_and_relations_state_the_labels():
    record = record_with(*CUPS[:2], ("knife", 80, 20, 95, 35))
    assert {answer for _, answer, _ in made(record, "counting")} == {"There are two cups.", "There is one knife."}
    assert not made(record_with(*CUPS, partial=["cup"]), "counting")
    relations = made(record_with(CUPS[0], ("knife", 80, 20, 95, 35), ("fork", 0, 40, 90, 55)), "relation")
    assert len(relations) == 3
    for _, answer, ((first,), (second,)) in relations:
        truth = {(0, 1): "left", (1, 0): "right", (2, 0): "lower", (2, 1): "lower"}.get((first, second), "higher")
        assert truth in answer
    assert [counted(*pair) for pair in [("apple", 1), ("person", 2), ("skis", 2), ("bus", 3)]] == [
        "an apple",
        "two people",
        "some skis",
        "three buses",
    ]


def test_misleading_questions_come_with_as_many_true_ones():
    def record():
        return record_with(*CUPS[:2], ("dog", 80, 20, 95, 35), absent=["cat", "train", "sofa"], captions=["A train."])

    absent = made(record(), "absent")
    assert [answer[:2] for _, answer, _ in absent] == ["No", "Ye"] * 2 and "train" not in str(absent)
    near = made(record(), "near_miss", NameLikeness("sentence-transformers/all-MiniLM-L6-v2"))
    assert [(answer, objects) for _, answer, objects in near] == [
        ("No, I see no cat, but I do see a dog.", [[2]]),
        ("Yes, I see a dog.", [[2]]),
    ]
    premises = made(record(), "false_premise")
    assert len(premises) == 6
    for (wrong, correction, objects), (right, _, same) in zip(premises[::2], premises[1::2], strict=True):
        assert wrong != right and objects == same and re.match("No, |There are two cups, not", correction)


@pytest.mark.parametrize(
    "caption, expected",
    [
        ("A small brown dog sits by two cups.", [("A small brown dog", [0]), ("two cups", [1, 2])]),
        ("The young man is riding a train", [("The young man", [3]), ("a train", [5])]),
        ("A cup near three cups", []),
        ("A man and a woman at a train station", []),
        ("A hot dog on a dog bed", []),
        ("An orange and white dog.", [("dog", [0])]),
    ],
)
def test_only_certain_phrases_of_a_caption_are_linked(caption, expected):
    others = ("person", 0, 0, 50, 60), ("person", 90, 0, 95, 9), ("train", 0, 0, 99, 20), ("orange", 1, 1, 9, 9)
    pieces = link_caption(caption, record_with(("dog", 0, 0, 30, 30), *CUPS[:2], *others, absent=["hot dog"]))
    assert [piece for piece in pieces if not isinstance(piece, str)] == expected
    assert "".join(piece if isinstance(piece, str) else piece[0] for piece in pieces) == caption


@pytest.mark.parametrize(
    "answer, cause",
    [
        ("[A dog](9) sleeps.", "does not exist"),
        ("[A dog](2) sleeps.", "does not name"),
        ("[Three cups](2, 3) stand.", "wrong number"),
        ("[A dog](1) chases a cat.", "absent class"),
        ("The caption says [a dog](1).", "its prompt"),
        ("A dog sleeps.", "nothing is grounded"),
    ],
)
def test_replies_are_checked_against_the_labels(answer, cause):
    record = record_with(*CUPS[:2], ("dog", 0, 0, 50, 50), absent=["cat"])
    (first, second) = read_reply(
        "**Q:** Who?\n**A:** [A puppy](1) and [two cups](2,3).\nQ: Why?\nA: Who knows.", record
    )["turns"]
    assert (first["question"], first["answer"], second["answer"]) == ("Who?", "A puppy and two cups.", "Who knows.")
    assert [link["objects"] for link in first["links"]] == [[2], [0, 1]]
    with pytest.raises(Rejected, match=cause):
        read_reply(f"Q: What?\nA: {answer}", record)


def test_an_endpoint_is_paid_once_and_its_key_is_never_shown(command, serve, photographs, monkeypatch, capsys):
    key, asked, state = "sk-very-secret-key", [], {"refuses": "coin"}

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            name = json.loads(request["messages"][-1]["content"])["objects"][0]["name"]
            allowed = self.headers["Authorization"] == f"Bearer {key}" and name != state["refuses"]
            asked.extend([name] * allowed)
            text = f"Q: What is here?\nA: [A {name}]({99 if name == 'cat' else 1})."
            body = (
                {"choices": [{"message": {"content": text}}]} if allowed else {"error": {"message": f"bad key {key}"}}
            )
            self.send_response(200 if allowed else 401)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    monkeypatch.setenv("OPENAI_API_KEY", key)
    arguments = f"data synthesize {photographs}/train.json --out made.jsonl --kind llm_chat --llm any".split()
    arguments += ["--endpoint", f"{serve(Endpoint)}/v1"]
    message = command(*arguments)
    assert "401" in message and key not in message + str(capsys.readouterr()) and not Path("made.jsonl").exists()
    state["refuses"] = None
    result = command(*arguments)
    assert (result["samples"], result["rejected"]) == ({"llm_chat": 4}, {"it cites an object that does not exist": 1})
    assert len(asked) == len(set(asked)) == 5
    assert sum(record["model_labelled"] for record in read_records(Path("made.jsonl"))) == 4
    assert not any(key in path.read_text() for path in Path().iterdir())


def test_a_local_models_noise_is_rejected_and_counted(command, tiny, photographs):
    result = command(
        "data", "synthesize", photographs / "val.json", "--out", "a.jsonl", "--kind", "llm_chat", "--llm", tiny("llama")
    )
    assert (result["samples"], result["rejected"]) == ({}, {"no question and answer": 2})


def test_a_journal_drops_only_its_unfinished_line(tmp_path):
    (tmp_path / "j").write_text('{"key": 1}\n{"key": 2, "te')
    Journal(tmp_path / "j", "key").add({"key": 3})
    assert list(Journal(tmp_path / "j", "key").entries) == ["1", "3"]


def test_a_crop_is_dimmed_outside_its_mask_and_padded():
    mask = np.zeros((50, 90), bool)
    mask[10:30, 20:60], mask[10:20, 20:40] = True, False
    crop = np.array(crop_for_captioning(Image.new("RGB", (90, 50), (200, 200, 200)), mask))[..., 0]
    assert (crop.shape, crop[2, 20], crop[12, 5], crop[25, 30]) == ((40, 40), 0, 20, 200)


@pytest.fixture
def label(command, tiny):
    Path("photos").mkdir()
    for seed in range(2):
        picture(seed=seed).save(f"photos/{seed}.png")
    options = ["--sam", tiny("sam2"), "--captioner", tiny("idefics3"), "--min-quality", 0, "--masks-per-image", 2]
    return lambda *more: command("data", "label", "photos", "--out", "work", *options, *more)


def test_photographs_are_labelled_by_a_chain_with_history_that_resumes(label, monkeypatch):
    real, histories = GroundedModel.chat, []

    def chat(*arguments, **options):
        histories.append(len(options["history"]))
        return real(*arguments, **options | {"max_new_tokens": 3})

    monkeypatch.setattr(GroundedModel, "chat", chat)
    records = read_records(Path(label()["labels"]))
    objects = [one for record in records for one in record["objects"]]
    assert histories == [0, 1, 2] * len(objects) and objects
    assert all(record["model_labelled"] for record in records) and all(one["mask"] for one in objects)
    Path("work/labels.jsonl").unlink()
    assert read_records(Path(label()["labels"])) == records and len(histories) == 3 * len(objects)


def test_questions_go_out_and_answers_come_back_as_llavas_files(label):
    questions = [json.loads(line) for line in Path(label("--export")["questions"]).read_text().splitlines()]
    assert all((Path("work") / one["image"]).exists() for one in questions)
    said = ["A mug.", "A red mug.", "1. A cup. It is red.\n2. Some china.\n3. A thing that"]
    lines = [json.dumps({"question_id": one["question_id"], "text": said[at % 3]}) for at, one in enumerate(questions)]
    Path("answers.jsonl").write_text("\n".join(lines[1:]))
    assert "1 questions have no answer" in label("--answers", "answers.jsonl")
    Path("answers.jsonl").write_text("\n".join(lines))
    record = read_records(Path(label("--answers", "answers.jsonl")["labels"]))[0]
    assert record["objects"][0]["descriptions"] == ["A red mug", "A cup", "Some china"]


def test_boxes_get_masks_from_real_sam(command):
    image = Image.new("RGB", (200, 120), "white")
    ImageDraw.Draw(image).ellipse((120, 20, 180, 80), "red")
    image.save("a.png")
    Path("l.jsonl").write_text(
        json.dumps({"deixis": 1, "image": "a.png", "objects": [{"name": "disc", "box": [119, 19, 182, 82]}]})
    )
    (record,) = read_records(Path(command("data", "label", "l.jsonl", "--out", "work")["labels"]))
    assert (
        record["model_labelled"]
        and mask_iou(decode_mask(record["objects"][0]["mask"], image.size), np.array(image)[..., 1] == 0) > 0.9
    )
