"""A build's steps, its captioners, embedders and channels."""

import base64
import io
import json
import shutil
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import launch, mask_iou
from panels import PANELS, build, embedder, photograph, true_captions, true_masks, write_field, write_scene
from PIL import Image

from deixis.data.nerfstudio import read_nerfstudio
from deixis.model import Camera, DeixisError, LanguageField
from deixis.model.field.automatic_masks import automatic_masks
from deixis.model.field.captions import embed_captions
from deixis.model.field.crops import crop_for_captioning
from deixis.model.field.embedder import TextEmbedder
from deixis.model.field.fusion import fuse_depth
from deixis.model.field.gaussians import MIN_COVER, Blend
from deixis.model.field.image_embedder import ImageEmbedder
from deixis.model.field.key_views import choose_key_views
from deixis.model.field.lifting import RegionLifter
from deixis.model.field.relevancy import Calibration, Channel, Scores, calibrate
from deixis.model.shapes import byte_tokenizer, square_processor
from deixis.train.field_models import FieldModels


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene"))


@pytest.fixture
def build_command(command, scene, monkeypatch):
    """With true masks."""
    monkeypatch.setattr(FieldModels, "_mask", lambda _, view: true_masks(view))
    return lambda *more: command("field", "build", scene, "sam=tiny:sam2", "captions_per_region=1", *more)


def test_a_stopped_build_resumes_and_only_what_changed_is_redone(scene, tmp_path):
    scene, done = shutil.copytree(scene, tmp_path / "scene"), []

    def masks(view):
        done.append(f"masks {view.name}")
        return true_masks(view)

    def captions(view, masks):
        done.append(f"captions {view.name}")
        if done.count("captions 1.png") == 1 and view.name == "1.png":
            raise KeyboardInterrupt
        return true_captions(view, masks)

    with pytest.raises(KeyboardInterrupt):
        build(scene, tmp_path / "work", masks, captions)
    field, whole = build(scene, tmp_path / "work", masks, captions), build(scene, tmp_path / "fresh")
    assert sorted(done[3:]) == [f"captions {name}.png" for name in "0112"]
    assert field.regions == whole.regions and torch.equal(field.weights, whole.weights)
    Image.fromarray(photograph(-0.3)[0]).save(scene / "0.png", compress_level=0)
    build(scene, tmp_path / "work", masks, captions)
    assert done[7:] == ["masks 0.png", "captions 0.png"]
    with pytest.raises(DeixisError, match="not empty"):
        build(scene, scene)


def test_a_held_out_view_is_never_read(scene, tmp_path):
    scene = shutil.copytree(scene, tmp_path / "scene")
    for name in ("1.png", "1-depth.png"):
        (scene / name).write_text("unreadable")
    field = build(scene, tmp_path / "work", hold_out="1.*")
    assert field.held_out == ("1.png",) and mask_iou(field.render("fruit", "1.png").mask, photograph(0)[2] == 1) > 0.7
    for names, cause in (("9.png", "has no view"), ("*", "leaves no view")):
        with pytest.raises(DeixisError, match=cause):
            build(scene, tmp_path / "work", hold_out=names)


def test_corrected_captions_are_rebuilt_without_the_scene(command, scene, tmp_path):
    path = write_field(scene, tmp_path / "field") / "captions.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines[1]["caption"], lines[2]["captions_by_view"] = "a saxophone", {"0.png": "a giraffe"}
    path.write_text("\r\n".join(map(json.dumps, lines[1:])), encoding="utf-8-sig")
    assert command("field", "rebuild", "field", "--out", "new")["corrected"] == 2
    field = LanguageField.load("new")
    found = [[one.region for one in field.query(text)] for text in ("wall", "saxophone", "giraffe", "an apple")]
    assert found == [[0], [1], [2], []] and [one.corrected for one in field.regions] == [False, True, True]
    path.write_text('{"region": 1}\n{"region": 3, "caption": "a cat"}')
    assert "line 2: the field's regions are 0 to 2" in command("field", "rebuild", "field", "--out", "bad")


def name_of(crop):
    centre = np.array(crop.convert("RGB"))[crop.height // 3, crop.width // 2].astype(int)
    return min(PANELS, key=lambda panel: np.abs(centre - panel[1]).sum())[0]


def test_crops_go_out_as_questions_and_come_back_as_answers(build_command):
    Path("prompts.jsonl").write_text('{"question_id": 1, "text": "Name it."}\n')
    options = "--out", "field", "--prompts", "prompts.jsonl"
    assert build_command(*options, "--export-questions", "asked")["questions"] == 3 and not Path("field").exists()
    questions = [json.loads(line) for line in Path("asked/questions.jsonl").read_text().splitlines()]
    assert {one["text"] for one in questions} == {"Name it."}
    answers = [json.dumps(one | {"text": name_of(Image.open(Path("asked") / one["image"]))}) for one in questions]
    Path("answers.jsonl").write_text("\n".join(answers[1:]))
    assert "has no answer" in build_command(*options, "--answers", "answers.jsonl")
    Path("answers.jsonl").write_text("\n".join(answers))
    build_command(*options, "--answers", "answers.jsonl")
    assert [region.caption for region in LanguageField.load("field").regions] == [panel[0] for panel in PANELS]


def test_an_endpoint_sees_each_crop_with_the_earlier_answers_and_is_paid_once(build_command, serve):
    asked = []

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"])
            encoded = asked[-1][0]["content"][0]["image_url"]["url"].partition(",")[2]
            name = name_of(Image.open(io.BytesIO(base64.b64decode(encoded))))
            text = f"1. {name}\n2. just {name}" if len(asked[-1]) == 5 else name
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

    options = "--captioner", "any", "--endpoint", f"{serve(Endpoint)}/v1", "--work", "work", "embedder=tiny:bert"
    for out in ("first", "second"):
        build_command("--out", out, *options)
    assert [len(messages) for messages in asked] == [1, 3, 5] * 3
    regions = LanguageField.load("second").regions
    assert [[*region.captions_by_view.values()] for region in regions] == [[p[0], f"just {p[0]}"] for p in PANELS]


class Crowded:
    """An embedder whose vectors all point nearly the same way, as BERT's do."""

    source = "crowded"

    def __call__(self, texts):
        return F.normalize(F.pad(embedder()(texts), (0, 1), value=6))


def test_calibration_makes_an_embedder_of_any_scale_usable():
    def matches(calibrated):
        channel = embed_captions([{"view": panel[0]} for panel in PANELS], Crowded(), calibrated)[1]
        scores = (Scores.of(channel.logits(text), None) for text in ("an apple", "a bike", "a saxophone"))
        return [one.matched.nonzero()[:, 0].tolist() for one in scores]

    assert matches(False) == [[], [], []] and matches(True) == [[1], [2], []]
    assert calibrate(Crowded()).sharpness == pytest.approx(37 * calibrate(embedder()).sharpness, rel=0.01)


def test_an_llm_without_a_padding_token_embeds_a_text_alike_in_any_batch(tiny, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = None
    tokenizer.save_pretrained(shutil.copytree(tiny("llama"), tmp_path / "llm"))
    model = TextEmbedder(str(tmp_path / "llm"))
    torch.testing.assert_close(model(["a cup", "a much longer text"])[:1], model(["a cup"]), atol=1e-4, rtol=0)


def test_fusing_weighs_the_logits_and_believes_a_correction(scene, tmp_path):
    field = build(scene, tmp_path, caption_share=0.1)
    swapped = Channel(field.captions.embeddings.flip(0), embedder(), Calibration())
    fused = replace(field, image=swapped)
    (match,) = fused.query("a bike")
    logit = 0.1 * field.captions.logits("a bike")[0, 0] + 0.9 * swapped.logits("a bike")[0, 0]
    assert (match.region, match.score) == (0, pytest.approx(logit.sigmoid().item()))
    corrected = replace(fused, regions=[one.model_copy(update={"corrected": True}) for one in field.regions])
    assert [match.region for match in corrected.query("a bike")] == [2]


def test_the_heat_falls_off_behind_the_best_region_and_agreeing_views_count():
    scores = Scores.of(torch.tensor([6.0, 6, 2]).expand(2, -1), torch.tensor([1, 9, 3]))
    assert scores.matched.tolist() == [True, True, False] and scores.relevancy.min() > 0.85
    assert scores.heat[2] < 0.2 < scores.heat[0] < 0.7 < 0.99 < scores.heat[1]


def test_clicks_go_to_the_gaps_and_find_a_thing_that_a_grid_would_miss():
    things = torch.zeros(256, 256, dtype=torch.long)
    things[:, 100:], things[60:70, 200:210] = 1, 2

    class Sam:
        clicks = 0

        def segment(self, features, size, corners, several):
            self.clicks += len(corners)
            columns, rows = (256 * corners[:, 0]).long().T
            masks = (things == things[rows, columns, None, None]) * 10.0 - 5
            return masks[:, None].expand(-1, 3, -1, -1), torch.ones(len(corners), 3)

    found = automatic_masks(sam := Sam(), torch.zeros(1), (256, 256), 3, 0.5)
    assert sorted((found > 0).sum((1, 2)).tolist()) == sorted(things.flatten().bincount().tolist()) and sam.clicks == 3


def test_key_views_are_those_that_show_something_new(scene):
    view, wall = read_nerfstudio(scene).views[0], F.pad(torch.rand(9000, 2) * torch.tensor([30, 0.5]), (0, 1), value=2)

    def at(x):
        return replace(view, name=str(x), camera=Camera(160, 90, 120, 120, 80, 45, np.eye(4) - x * np.eye(4, k=3)))

    views = [at(x) for x in (*np.linspace(2, 2.001, 20), 8, 14, 20, 26, 99)]
    assert sorted(round(float(one.name)) for one in choose_key_views(views, wall, 12)) == [2, 8, 14, 20, 26]
    assert len(choose_key_views(views, wall, 2)) == 2


def test_the_benchmark_counts_every_mask_of_every_view(command, scene, monkeypatch):
    clock = [0.0]

    def ask(_, view, masks):
        clock[0] += len(masks)
        return [["a thing"]] * len(masks)

    monkeypatch.setattr(FieldModels, "_mask", lambda _, view: true_masks(view))
    monkeypatch.setattr(FieldModels, "_ask", ask)
    monkeypatch.setattr("deixis.scripts.bench.setup.now", lambda: clock[0])
    result = command(
        "bench", "field", "--data", scene, "--backbone", "tiny:llava", "--sam", "tiny:sam2", "--regions", 2
    )
    assert (result["deixis"]["seconds"], result["baseline"]["seconds"], result["ratio"]) == (9, 9, 1)


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_the_image_channel_is_the_models_own_similarity_and_moves_with_the_field(build_command, tmp_path, family):
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = layers | {"vocab_size": 272, "max_position_embeddings": 16}, layers | {"image_size": 32}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    parts = model, tokenizer, prepare = (
        transformers.AutoModel.from_config(config).eval(),
        byte_tokenizer(),
        square_processor(32),
    )
    for part in parts:
        part.save_pretrained(tmp_path / "both")
    ours, photo = ImageEmbedder(str(tmp_path / "both"), "fp32"), Image.fromarray(photograph(0)[0])
    everything = np.ones((90, 160), bool)
    shown = photo if family == "Siglip" else crop_for_captioning(photo, everything)
    ids = tokenizer(["a cup"], padding="max_length", max_length=16, return_tensors="pt").input_ids
    theirs = model(input_ids=ids, **prepare(shown, return_tensors="pt"))
    vectors = ours.things(photo, [photograph(0)[2] == 0, *[everything] * 9])
    torch.testing.assert_close((ours(["A cup"]), vectors[9:]), (theirs.text_embeds, theirs.image_embeds))
    assert not torch.allclose(vectors[0], vectors[1])  # the same crop, with another mask

    build_command("--out", "field", "channel=image", "image_embedder=both", "embedder=tiny:bert")
    shutil.rmtree("both")
    field = LanguageField.load(shutil.move("field", "moved"))
    assert field.channel == "image" and len(field.select("a cup")[0].unique()) > 2
    with pytest.raises(DeixisError, match="no captions channel"):
        field.use("captions")


def test_without_depth_a_mask_does_not_leak_onto_what_lies_behind(scene):
    views = read_nerfstudio(scene).views
    lifter = RegionLifter(gaussians := fuse_depth(views))
    for view in views:
        lifter.add_view(replace(view, depth_path=None), true_masks(view))
    members, weights = lifter.weights(0)
    assert [len(region) for region in lifter.regions] == [3, 3, 3]
    for number in (1, 2):
        depths = -gaussians.means[((members == number) & (weights > 0.5)).any(1), 2]
        assert len(depths) > 50 and (depths - PANELS[number][4]).abs().max() < 0.01


def test_refinement_follows_the_renderers_gradient_and_sharpens_an_unseen_view(scene):
    views = read_nerfstudio(scene).views
    lifter = RegionLifter(gaussians := fuse_depth(views))
    for view in (views[0], views[2]):
        lifter.add_view(view, true_masks(view))
    members, weights = lifter.weights(0)

    def loss(values, view):
        blend = Blend.of(gaussians, view.camera)
        drawn = blend.draw(torch.zeros(len(gaussians), 3).scatter_add(1, members.long(), values * (weights > 0)))
        cover = blend.cover()[..., None]
        wanted = (true_masks(view) > 0).permute(1, 2, 0) * cover / cover.clamp_min(MIN_COVER)
        return (0.5 * cover.clamp_min(MIN_COVER) * (drawn - wanted).square()).sum()

    (gradient,) = torch.autograd.grad(loss(values := weights.clone().requires_grad_(), views[0]), values)
    ours = lifter._supervision(0, members, weights).gradient(weights.numpy().ravel())
    np.testing.assert_allclose(ours, gradient.flatten(), atol=1e-3)
    assert gradient.abs().max() > 0.1 and loss(lifter.weights(20)[1], views[1]) < loss(weights, views[1])


def test_a_finished_stage_of_an_earlier_release_is_still_accepted(train, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    path = run / "stage5_field/settings.json"
    stored = json.loads(path.read_text())
    with pytest.raises(DeixisError, match=r"field\.refine_steps was 0"):
        train("field", run, "field.refine_steps=1")
    del stored["cameras"]
    stored["field"] = {"key_views": 6, "clicks_per_side": 3, "min_mask_quality": 0.0, "captions_per_region": 3}
    stored["field"]["embedder"] = "tiny:bert"
    path.write_text(json.dumps(stored))
    train("field", run)
    with pytest.raises(DeixisError, match=r"field\.key_views was 6"):
        train("field", run, "field.key_views=1")


@pytest.mark.slow
def test_two_ranks_share_the_views_and_build_the_same_field(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("stage5_field"))
    launch("train/stage5_field.py --recipe tiny", run, ranks=2)
    one, two = (LanguageField.load(folder / "stage5_field/field") for folder in (tiny_run, run))
    assert one.regions == two.regions
    torch.testing.assert_close(one.weights, two.weights)
