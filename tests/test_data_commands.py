import io
import json
import re
import zipfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from helpers import logged


def test_check_counts_labels_alone_or_with_their_images(command, photographs):
    content = json.loads((photographs / "train.json").read_text())
    content["images"][0]["file_name"] = "lost.png"
    Path("l.json").write_text(json.dumps(content))
    alone = command("data", "check", "l.json")
    assert (alone["format"], alone["images"], alone["problems"]) == ("coco", 5, [])
    assert alone["objects"] == sum("bbox" in note for note in content["annotations"])
    (problem,) = command("data", "check", "l.json", "--images", photographs)["problems"]
    assert "image 1: lost.png is not in" in problem


def test_synthesized_data_is_shown_converted_and_trained_on(command, train, photographs, tmp_path):
    made = command("data", "synthesize", photographs / "train.json", "--out", "made.parquet")
    assert len(made["samples"]) == 9 and "already exists" in command(
        "data", "convert", photographs, "--out", "made.parquet"
    )
    command("data", "convert", "made.parquet", "--out", "made.jsonl")
    assert command("data", "check", "made.jsonl")["conversations"] == sum(made["samples"].values())

    shown = command("data", "show", "made.jsonl", "--count", 2)
    page = Path(shown["page"]).read_text()
    assert shown["samples"]["region_chat"] == 2 and "&lt;g_s&gt;" in page and re.search(r"\]&lt;region&gt;", page)
    settings = (
        "ground.samples=32",
        "ground.validations=1",
        "model={backbone: 'tiny:idefics3', sam: 'tiny:sam2', second_encoder: null}",
    )
    run = train(
        "ground", tmp_path / "run", *settings, "data.max_validation_images=0", recipe="finetune", data=["made.parquet"]
    )
    assert sum(logged(run / "stage2_ground", "objects")) > 0
    # The tiny tower's side makes these photographs large, so the recipe trained on tiles.
    assert json.loads((run / "stage2_ground/model/config.json").read_text())["model"]["tiles"]


@pytest.fixture
def mirror(serve):
    """Serves one archive under every name, and drops the connection half way for as long as it is told to."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("refcoco/refs.bin", np.random.default_rng(0).bytes(40_000))
        file.writestr("../escaped.txt", "x")
    state = {"body": archive.getvalue(), "tag": '"1"', "allowed": 10**9, "sent": 0}

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            resumes = self.headers["If-Range"] == state["tag"]
            body = state["body"][int(self.headers["Range"][6:-1]) if resumes else 0 :]
            self.send_response(206 if resumes else 200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", state["tag"])
            self.end_headers()
            body = body[: state["allowed"]]
            state["sent"] += len(body)
            self.wfile.write(body)

    return state, serve(Mirror)


def test_a_download_resumes_and_is_not_repeated(command, mirror):
    state, address = mirror
    state["allowed"] = 3000
    assert "the same command goes on" in command("data", "download", "refcoco", "--mirror", address)
    state["allowed"] = 10**9
    for _ in range(2):
        assert command("data", "download", "refcoco", "--mirror", address) == {"refcoco": "datasets/refcoco"}
        assert 0 <= state["sent"] - 3 * len(state["body"]) < 10
    assert Path("datasets/refcoco/refcoco/refs.bin").read_bytes() == np.random.default_rng(0).bytes(40_000)
    assert not Path("datasets/escaped.txt").exists()


def test_a_file_that_changed_is_fetched_afresh(command, mirror):
    state, address = mirror
    state |= {"allowed": 3000, "body": b"old" * 9000}
    command("data", "download", "llava-instruct", "--mirror", address)
    state |= {"allowed": 10**9, "body": b"new" * 9000, "tag": '"2"'}
    command("data", "download", "llava-instruct", "--mirror", address)
    assert Path("datasets/llava-instruct/llava_instruct_150k.json").read_bytes() == state["body"]


def test_a_recipe_stands_for_its_sets(command, mirror):
    assert set(command("data", "download", "llava-7b", "--mirror", mirror[1])) == {
        "coco",
        "refcoco",
        "visual-genome",
        "llava-instruct",
    }
    assert "is none of coco" in command("data", "download", "cocoa", "--mirror", mirror[1])
