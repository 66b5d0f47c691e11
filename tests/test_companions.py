"""The recognizer and the captioner from data to release, and their benchmarks."""

import json
import shutil

import pytest
import torch
from eval_files import write, write_all
from helpers import exact_on_cpu, launch, logged, picture, weights
from PIL import Image

from deixis.data.nouns import image_labels, nouns
from deixis.data.sources import read_records
from deixis.model import Captioner, DeixisError, GroundedModel
from deixis.model.companions import COMPANIONS, SHIPPED
from deixis.model.recognizer import Recognizer
from deixis.train.companion_release import release_all
from deixis.train.release import release

BOTH, HARD = "recognizer captioner", "captioner.model.attention=hard"


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    return train(BOTH, tmp_path_factory.mktemp("companions") / "run", HARD)


@pytest.fixture(scope="module")
def released(run):
    release_all(run, run.parent / "first", release)
    return (run.parent / "first").rename(run.parent / "moved")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("benchmarks"))


def test_labels_are_singular_nouns_and_class_names():
    assert nouns("Two MEN watch a person's laptop in front of 3 buses.") == ("man", "person", "laptop", "bus")
    assert nouns("A photo of a watch and some skis") == ("watch", "ski") and nouns("...") == ()
    objects = [{"name": "Bat_(animal)"}, {"name": "hot dog"}, {"name": None}]
    assert image_labels({"objects": objects, "captions": ["Dogs are running."]}) == ["bat", "dog", "hot dog"]


def test_a_resumed_run_ends_with_the_same_weights(train, run, tmp_path):
    train(BOTH, tmp_path, HARD, "engine.stop_after=3")
    with pytest.raises(DeixisError, match="recognizer is unfinished"):
        release_all(tmp_path, tmp_path / "release", release)
    with pytest.raises(DeixisError, match=r"recognizer\.batch was 2, and is now 3"):
        train("recognizer", tmp_path, "recognizer.batch=3")
    train("captioner", tmp_path, HARD, "engine.stop_after=1")
    train(BOTH, tmp_path, HARD)
    for kind in COMPANIONS:
        torch.testing.assert_close(weights(tmp_path / kind / "model"), weights(run / kind / "model"), **exact_on_cpu)
        assert logged(tmp_path / kind, "samples") == [2, 4, 6, 8] and logged(run / kind, "language_loss", "validation")


def test_both_go_on_from_a_release_and_learn_their_photographs(train, released, tmp_path):
    more = (f"{kind}.{setting}" for kind in COMPANIONS for setting in ("samples=60", "batch=3", "validations=0"))
    train(BOTH, tmp_path / "run", *more, "recognizer.train.adapter=2e-2", "captioner.dropout=0", init=released)
    for kind in COMPANIONS:
        losses = logged(tmp_path / "run" / kind, "language")
        assert sum(losses[-3:]) < 0.9 * sum(losses[:3])
    release_all(tmp_path / "run", tmp_path / "release", release)
    assert len(json.loads((tmp_path / "release/captioner/training.json").read_text())) == 2
    assert Captioner.from_pretrained(tmp_path / "release").network.config.attention == "hard"


def test_a_moved_release_answers_as_its_run_does(run, released, command, tmp_path, monkeypatch):
    model, alone = GroundedModel.from_pretrained(released), Recognizer.from_pretrained(run)
    assert model.can_recognize and "recognizer" not in vars(model)
    assert model.recognize(picture(), 4) == alone.name(alone.encode(picture()), picture().size, 4)
    assert model.recognizer.shares_tower and not (released / "recognizer/base").exists()
    picture().save(tmp_path / "photo.png")
    monkeypatch.setenv("DEIXIS_MODEL", str(released))
    result = command("caption", "photo.png")
    assert result["text"] == Captioner.from_pretrained(run).caption(picture()).text
    assert [one["word"] for one in result["attention"]] == result["text"].split() != []
    assert (tmp_path / result["picture"]).exists()


def test_mistakes_are_named(train, released, command, data, tmp_path):
    with pytest.raises(DeixisError, match="has no captioner section"):
        train("captioner", tmp_path / "a", "captioner=null")
    with pytest.raises(DeixisError, match="no image with captions"):
        train("captioner", tmp_path / "b", data=[data["pope"]])
    shutil.copytree(released / "captioner", tmp_path / "bad/captioner")
    config = tmp_path / "bad/captioner/config.json"
    config.write_text(config.read_text().replace("./base/encoder", str(released / "captioner/base/encoder")))
    picture().save(tmp_path / "photo.png")
    assert "lies outside" in command("caption", "photo.png", "--model", "bad")
    assert "has no recognizer" in command("eval", "recognition", "--data", data["recognition"], "--model", "bad")
    assert "--captioner is for captions" in command("eval", "pope", "--data", data["pope"], "--captioner")


def test_recognition_is_scored_for_each_image_at_k(command, data, released, tiny, tmp_path):
    def score(*options):
        return command("eval", "recognition", "--data", data["recognition"], "--embedder", tiny("bert"), *options)

    # Image 1 has man, dog, people, street and person.
    answers = write(tmp_path / "answers.jsonl", [{"question_id": 1, "text": "Dog, dog, bus, street,\nman, person"}])
    result = score("--predictions", answers, "--top-k", 4)
    assert [3 * result[f"exact_{name}"] for name in ("recall", "precision", "f1")] == pytest.approx([0.6, 0.75, 2 / 3])
    assert result["exact_recall"] < result["recall"] < 1 / 3 and result["missing"] == 2
    assert score("--model", released, "--search", "greedy", "--top-k", 2)["missing"] == 0
    training = shutil.copyfile(data["captions"], tmp_path / "captions_train.json")
    assert score("--commonest", training, "--top-k", 1)["exact_precision"] == pytest.approx(2 / 3)  # dog


def test_attention_is_scored_by_the_nouns_that_name_a_labelled_class(command, data, released, tmp_path):
    peaks = {"Two": (0, 0), "men": (10, 10), "walk": (0, 0), "a": (0, 0), "dog": (99, 1), "bus": (30, 50)}
    row = {"question_id": 1, "instances": [{"phrase": word, "box": point * 2} for word, point in peaks.items()]}
    result = command(
        "eval", "attention", "--data", data["attention"], "--predictions", write(tmp_path / "a.jsonl", [row])
    )
    assert (result["peak_in_box"], result["peak_in_box_without_people"]) == (0.5, 0)
    for name, more in (("attention", ()), ("captions", ("--tokenizer", "plain"))):
        result = command("eval", name, "--data", data[name], "--model", released, "--captioner", "--beams", 2, *more)
        assert result["missing"] == result["unparsable"] == 0 and "captioner" in result["model"]


def test_native_labels_that_give_no_size_are_scored_at_their_photographs(command, tmp_path):
    picture(1600, 200).save(tmp_path / "wide.png")
    row = {"deixis": 1, "image": "wide.png", "objects": [{"name": "dog", "box": [1200, 0, 1500, 200]}]}
    answer = {"question_id": 1, "instances": [{"phrase": "dog", "box": [1400, 100] * 2}]}
    labels, answers = write(tmp_path / "labels.jsonl", [row]), write(tmp_path / "answers.jsonl", [answer])
    result = command("eval", "attention", "--data", labels, "--predictions", answers)
    assert (result["peak_in_box"], result["centre_in_box"]) == (1, 0)


def test_masks_of_unlabelled_photographs_get_names(command, released, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("deixis.data.synthesis.mask_names._MIN_SCORE", 0)
    (tmp_path / "photos").mkdir()
    picture().save(tmp_path / "photos/a.png")
    options = "--sam", tiny("sam2"), "--min-quality", -9, "--masks-per-image", 2, "--recognize", "--model", released
    (record,) = read_records(tmp_path / command("data", "label", "photos", "--out", "out", *options)["labels"])
    names = {one["name"] for one in record["objects"]}
    assert record["model_labelled"] and names == set(record["partial"]) and names and all(names)


def test_a_fields_regions_get_names_beside_their_captions(train, tiny_run, tiny_release, command, tmp_path):
    def build(model):
        settings = "embedder=tiny:bert channel=captions clicks_per_side=2 min_mask_quality=0 recognize=true"
        return command("field", "build", tiny_run / "data/stereo", "--out", "f", "--model", model, *settings.split())

    assert "has no recognizer" in build(tiny_release)
    release_all(train("recognizer", tmp_path / "run", init=tiny_release), tmp_path / "release", release)
    lines = (tmp_path / build("release")["field"] / "captions.jsonl").read_text().splitlines()
    assert any(view.endswith("#2") for line in lines for view in json.loads(line)["captions_by_view"])


def test_the_benchmark_gives_both_sides_as_much_to_say(command):
    result = command("bench", "recognize", "--backbone", "tiny:idefics3", "--blocks", 1, "--steps", 1)
    assert len(result["workload"]["labels"]) == 10 and result["workload"]["tokens"] >= 20
    assert result["ratio"] == result["baseline"]["seconds"] / result["deixis"]["seconds"]


def test_the_shipped_ones_are_small_and_know_a_cat():
    import skimage.data

    for kind, limit in (("recognizer", 5e6), ("captioner", 8e6)):
        assert 0 < sum(path.stat().st_size for path in (SHIPPED / kind).iterdir()) <= limit
    assert Captioner.from_pretrained().caption(skimage.data.chelsea()).text.count("cat")
    recognizer, cat = Recognizer.from_pretrained(), Image.fromarray(skimage.data.chelsea())
    assert recognizer.name(recognizer.encode(cat), cat.size, 1)[0].text == "cat"


@pytest.mark.slow
@pytest.mark.parametrize("entry, zero", [("recognizer", 3), ("captioner", 2)])
def test_two_ranks_train_as_one_does(train, tmp_path, entry, zero):
    # The last step has one image, so one rank runs a stand-in.
    settings = [f"{entry}.samples=7", "engine.precision=fp32", "captioner.dropout=0"]
    launch(f"train/{entry}.py --recipe tiny {' '.join(settings)} engine.zero={zero}", tmp_path / "two", ranks=2)
    train(entry, tmp_path / "one", *settings)
    assert logged(tmp_path / "two" / entry) == pytest.approx(logged(tmp_path / "one" / entry), rel=1e-3)
