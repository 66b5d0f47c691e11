"""What all benchmarks share: running a model, resuming, ranks, leaks, files of answers, intervals and reports."""

import json
import pickle
import shutil

import numpy as np
import pytest
from eval_files import BOX, instances, reference, write, write_all, write_images
from helpers import picture, shell

from deixis.data.corpus import Corpus, prepare_corpus
from deixis.data.sources import Labels, read_records
from deixis.eval.catalog import BENCHMARKS
from deixis.eval.statistics import Metric, Totals, estimate, interval
from deixis.model import GroundedModel, Grounding, Instance, Reply
from deixis.model.compact_mask import CompactMask
from deixis.train.ranks import free_port
from deixis.train.recipe import load_recipe


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("benchmarks"))


@pytest.fixture
def run(data, command, tiny_release):
    def evaluate(name, *options, on=None, model=tiny_release):
        return command("eval", name, "--data", on or data[name], "--model", model, *options)

    return evaluate


@pytest.fixture
def pope(data, command):
    """Score answers to the POPE files."""

    def score(*paths, on="", options=()):
        given = (word for path in paths for word in ("--predictions", path))
        return command("eval", "pope", "--data", data["pope"] / on, *given, *options)

    return score


@pytest.fixture
def on_cpu(monkeypatch):
    """Where the language model runs in fp32, so that an answer does not depend on its batch."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def figures(result):
    return {name: (result[name], result["intervals"][name]) for name in result["intervals"]}


def answers(*texts, **more):
    return [{"question_id": number, "text": text, **more} for number, text in enumerate(texts, start=1)]


def rows_of(folder):
    return list(map(json.loads, (folder / "answers.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("name", [name for name in BENCHMARKS if name != "recognition"])
def test_a_model_answers_every_question_and_its_answers_score_the_same_as_a_file(run, command, data, tmp_path, name):
    options = ["--tokenizer", "plain"] * (name == "captions") + ["--threshold", 0.99] * (name == "gres")
    chats = name in ("regions", "grounding-bench", "ferret-bench", "llava-bench", "pope", "captions", "retention")
    chats |= name == "attention"
    brief = ["--max-new-tokens", 6] * chats
    result = run(name, *options, *brief, "--out", "run")
    assert result["missing"] == 0 and result["unparsable"] < result["samples"] == len(rows_of(tmp_path / "run"))
    assert result["hashes"].keys() >= {"checkpoint", "data", "images"} and result["protocol"]
    page = (tmp_path / result["report"]).read_text()
    # `attention` ranks an answer by the classes that it names, and a random model names none.
    assert "Worst cases" in page and ("<img" in page) == (name != "attention") and "no photograph" not in page
    if name == "retention":
        run("pope", *brief, "--base", "--out", "base")
        options += ["--base-answers", "base/answers.jsonl"]
    again = command("eval", name, "--data", data[name], "--predictions", "run/answers.jsonl", *options)
    assert figures(again) == figures(result) and again["hashes"]["data"] == result["hashes"]["data"]


def test_regions_reach_the_model_and_its_groundings_reach_the_marks(run, tmp_path, monkeypatch):
    asked = {}

    def chat_many(self, image, questions, regions, grounded, max_new_tokens):
        asked.update(
            {
                text: (grounded, [one.data.ravel() for one in some])
                for text, some in zip(questions, regions, strict=True)
            }
        )
        men, dog = (
            [Instance(BOX[n], CompactMask.of(np.ones((60, 100), bool)), 1) for n in some] for some in ((11, 12), (13,))
        )
        groundings = [Grounding("Two men", (0, 7), men), Grounding("a dog", (13, 18), dog)]
        return [Reply("Two men walk a dog.", groundings * grounded)] * len(questions)

    monkeypatch.setattr(GroundedModel, "chat_many", chat_many)
    run("ferret-bench", "--out", "ferret")
    grounded, (box,) = asked["What is the object <region> doing?"]
    assert not grounded and box == pytest.approx(BOX[11], abs=0.1)
    assert [row["text"] for row in rows_of(tmp_path / "ferret")] == [
        "Two men [0.000, 0.000, 0.200, 0.667] [0.500, 0.000, 0.900, 0.833] walk a dog [0.200, 0.667, 0.400, 1.000].",
        "Two men walk a dog.",
    ]
    # The answer is perfect for the first image, and is given for all three.
    result = run("grounding-bench")
    assert (result["embedding_recall"], result["embedding_precision"]) == (3 / 6, 3 / 9)
    run("llava-bench")
    assert [asked[text][0] for text in ("Describe it.", "Is it big?")] == [True, False]


def test_one_question_at_a_time_gives_the_same_answers(run, command, tmp_path, on_cpu):
    run("res", "--one-at-a-time", "--out", "slow"), run("res", "--out", "fast")
    for slow, fast in zip(rows_of(tmp_path / "slow"), rows_of(tmp_path / "fast"), strict=True):
        assert slow["instances"][0]["box"] == pytest.approx(fast["instances"][0]["box"], abs=0.01)
    difference = command("eval", "compare", "slow", "fast")
    assert difference["giou"] == pytest.approx(0, abs=1e-3) and difference["speed_ratio"] > 0


def test_a_killed_run_resumes_and_two_ranks_agree_with_one(run, data, tiny_release, tmp_path, monkeypatch, on_cpu):
    whole = run("res", "--out", "whole")
    journal = shutil.copytree(tmp_path / "whole", tmp_path / "killed") / "journal/rank-0.jsonl"
    first, second, _ = journal.read_text().splitlines(keepends=True)
    journal.write_text(first + second[:40])
    launcher = f"CUDA_VISIBLE_DEVICES= torchrun --nproc_per_node 2 --master_port {free_port()} --no-python"
    done = shell(
        f"{launcher} deixis eval res --data {data['res']} --model {tiny_release} --out killed --json", cwd=tmp_path
    )
    resumed = json.loads(done.stdout)
    assert resumed["resumed_images"] == 1 and journal.with_name("rank-1.jsonl").read_text().count("\n") == 1
    assert [resumed[name] for name in ("ciou", "giou", "box_iou")] == pytest.approx(
        [whole[name] for name in ("ciou", "giou", "box_iou")], abs=1e-4
    )
    monkeypatch.setattr(GroundedModel, "from_pretrained", None)  # a finished run loads no model
    assert figures(run("res", "--out", "killed")) == figures(resumed)


def test_a_folder_never_mixes_answers(run, tiny_run, tmp_path):
    first = run("pope", "--max-new-tokens", 2, "--out", "run")
    assert "another max new tokens" in run("pope", "--max-new-tokens", 3, "--out", "run")
    assert "another data, images" in run("pope", "--max-new-tokens", 2, "--limit", 1, "--out", "run")
    assert "another checkpoint" in run(
        "pope", "--max-new-tokens", 2, "--out", "run", model=tiny_run / "stage3_chat/model"
    )
    write_images(tmp_path / "other", ["000000000002.jpg", "000000000001.jpg"])
    assert "another images" in run("pope", "--max-new-tokens", 2, "--images", "other", "--out", "run")
    assert "not empty" in run("pope", "--out", "other")
    assert json.loads((tmp_path / "run/result.json").read_text())["hashes"] == first["hashes"]


def test_trained_images_are_refused_by_id_and_by_content(run, tiny_release, photographs, tmp_path):
    model = shutil.copytree(tiny_release, tmp_path / "model")
    trained = json.loads((model / "trained_images.json").read_text())
    write(model / "trained_images.json", trained | {"coco_ids": [2]})
    assert "trained on 1 of these 3 images" in run("rec", model=model) and not (tmp_path / "out").exists()
    skipped, allowed = (run("rec", "--trained-images", policy, model=model) for policy in ("skip", "allow"))
    assert (skipped["images"], skipped["skipped_images"], allowed["images"], allowed["trained_images"]) == (2, 1, 3, 1)

    (tmp_path / "renamed").mkdir()
    for number, record in enumerate(one for one in read_records(photographs) if one["image"]):
        shutil.copyfile(record["image"], tmp_path / f"renamed/{number}.png")
    assert "trained on" in run("retention", on=tmp_path / "renamed")


def test_a_release_carries_the_results_of_its_own_weights(run, command, tiny_run, tmp_path):
    result = run("rec", "--split", "val")
    run("pope", "--by-grounding", model=tiny_run / "stage3_chat/model")
    command("release", tiny_run, "--out", "release")
    card = (tmp_path / "release/README.md").read_text()
    assert f"| box_iou | {result['box_iou']:.3f} |" in card and "deixis eval rec --data refcoco --split val" in card
    assert result["hashes"]["checkpoint"] in card and "pope" not in card and str(tmp_path.parent) not in card


def test_true_boxes_through_a_frozen_sam(command, data, tiny):
    result = command("eval", "res", "--data", data["res"], "--true-boxes", tiny("sam2"))
    assert result["box_iou"] == 1 and result["ciou"] < 1 and result["model"].startswith("true boxes")
    assert "is for res" in command("eval", "rec", "--data", data["rec"], "--true-boxes", tiny("sam2"))


def test_answers_find_their_split(pope, tmp_path):
    right, wrong = answers("Yes", "No", "Yes", "No"), answers("No", "Yes", "No", "Yes")
    assert "question 1 is in popular and random" in pope(write(tmp_path / "a.jsonl", right))
    assert pope("a.jsonl", options=("--split", "random"))["accuracy"] == 1
    by_name = pope(write(tmp_path / "Random.jsonl", right), write(tmp_path / "popular/b.jsonl", wrong))
    rows = [row | {"split": "random"} for row in right] + [row | {"category": "popular"} for row in wrong]
    assert figures(by_name) == figures(pope(write(tmp_path / "c.jsonl", rows)))
    assert [by_name["splits"][split]["accuracy"] for split in ("random", "popular")] == [1, 0]
    part = pope("Random.jsonl", "popular/b.jsonl", options=("--limit", 1))
    assert (part["samples"], part["unmatched"], part["accuracy"]) == (4, 0, 0.5)


@pytest.mark.parametrize(
    "content, cause",
    [
        ('{"question_id": 1, "text": "Yes"}\n{"question_id": 1, "text": "No"}', "line 2: question random/1 has two"),
        ('{"text": "Yes"}', "line 1: it has no question_id"),
        ('{"question_id": 99, "text": "Yes"}', "none of its answers"),
        ('{"question_id": 1, "text": "Ye', "line 1: not valid JSON"),
        (
            '{"question_id": 1, "prompt": "Is there a dog in the image?\\nBe brief."}',
            "but question 1 is 'Is there a per",
        ),
    ],
)
def test_a_bad_file_of_answers_is_named(pope, tmp_path, content, cause):
    (tmp_path / "answers.jsonl").write_text(content)
    message = pope("answers.jsonl", on="coco_pope_random.json")
    assert message.startswith("error: answers.jsonl") and cause in message


def test_files_as_people_save_them_give_the_same_result(pope, command, data, tmp_path):
    rows, questions = answers("Yes", "Yes", "No", "No"), data["pope"] / "coco_pope_random.json"
    clean = pope(write(tmp_path / "clean.jsonl", rows), on=questions.name)
    lines = "\r\n\r\n".join(json.dumps(row | {"question_id": str(row["question_id"])}) for row in reversed(rows))
    (tmp_path / "saved.jsonl").write_bytes(lines.encode("utf-8-sig"))
    (tmp_path / "POPE_Random.JSON").write_bytes(questions.read_text().replace('"yes"', '"Yes "').encode("utf-8-sig"))
    saved = command("eval", "pope", "--data", ".", "--predictions", "saved.jsonl")
    assert figures(saved) == figures(clean) and saved["hashes"]["data"] == clean["hashes"]["data"]


def test_mistaken_options_are_named(pope, command, data, tmp_path):
    path = write(tmp_path / "random.jsonl", answers("<script>alert(1)</script>"))
    assert "does not take --min-area" in pope(path, options=("--min-area", 0.1))
    assert "this data has popular, random" in pope(path, options=("--split", "val"))
    assert "no questions for pope" in command("eval", "pope", "--data", data["rec"], "--predictions", path)
    assert "already exists" in command("eval", "pope", "--data", data["pope"], "--export-questions", path)
    page = (tmp_path / pope(path)["report"]).read_text()
    assert "&lt;script&gt;" in page and "<script" not in page


def test_intervals_resample_images_and_not_questions():
    def width(copies):
        marks = [{"right": image % 2} for image in range(100) for _ in range(copies)]
        totals = Totals(marks, [str(image) for image in range(100) for _ in range(copies)])
        return np.diff(interval(estimate({"right": Metric("")}, totals)["right"].resampled))[0]

    assert width(1) == width(25) == pytest.approx(2 * 1.96 * (0.25 / 100) ** 0.5, rel=0.1)


def test_a_paired_interval_sees_what_separate_ones_cannot(command, tmp_path):
    questions = [{"question_id": n, "image": f"{n}.jpg", "text": "Is it?", "label": "yes"} for n in range(1, 101)]
    write(tmp_path / "pope.json", questions)
    results = []
    for name, right in (("a", 50), ("b", 58)):
        path = write(tmp_path / f"{name}.jsonl", answers(*["Yes"] * right, *["No"] * (100 - right)))
        results.append(command("eval", "pope", "--data", "pope.json", "--predictions", path, "--out", name))
    assert results[0]["intervals"]["accuracy"][1] > results[1]["intervals"]["accuracy"][0]
    difference = command("eval", "compare", "a", "b/result.json")
    assert difference["accuracy"] == pytest.approx(0.08) and 0 < difference["intervals"]["accuracy"][0] < 0.05
    command("eval", "pope", "--data", "pope.json", "--predictions", path, "--limit", 99, "--out", "c")
    assert "not the same" in command("eval", "compare", "a", "c")


def test_a_run_inside_a_folder_of_labels_is_not_part_of_it(tmp_path):
    write_images(tmp_path / "images", ["a.jpg"])
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    before = Labels(tmp_path).files()
    write(tmp_path / "run/run.json", {})
    write_images(tmp_path / "run/pictures", ["b.jpg"])
    (tmp_path / "run/merges.txt").write_text("a b\n")
    assert Labels(tmp_path).files() == before == [tmp_path / "labels/a.txt"] and len(read_records(tmp_path)) == 1
    (tmp_path / "Masks").mkdir()
    picture().save(tmp_path / "Masks/a.png")
    assert tmp_path / "Masks/a.png" in Labels(tmp_path).files()


def test_categories_draws_masks_only_for_what_it_scores(run, tmp_path, monkeypatch):
    monkeypatch.setattr("deixis.eval.benchmarks.categories.MAX_INSTANCES", 3)
    run("categories", "--threshold", 1, "--limit", 1, "--out", "ap")
    run("categories", "--threshold", 1, "--limit", 1, "--absent", 1, "--out", "no-ap")
    ap, no_ap = rows_of(tmp_path / "ap"), rows_of(tmp_path / "no-ap")
    assert [sum(len(row["candidates"]) for row in rows) for rows in (ap, no_ap)] == [3, 0]
    assert sum(bool(row.get("last_resort")) for row in no_ap) == len(no_ap) - 1


def test_the_refcoco_recipe_keeps_out_the_held_out_images_of_every_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "datasets/coco/train2017")
    write(tmp_path / "datasets/coco/annotations/instances_train2017.json", instances())
    # Each of the first two images is for training in two sets, and held out in the third.
    for name, held_out in (("refcoco", {1: "testA"}), ("refcoco+", {}), ("refcocog", {2: "val"})):
        listed = [reference(10 * n + 1, n, held_out.get(n, "train"), {n: "that one"}) for n in (1, 2, 3)]
        folder = write(tmp_path / "datasets/refcoco" / name / "instances.json", instances()).parent
        (folder / "refs(unc).p").write_bytes(pickle.dumps(listed))
    settings = load_recipe("refcoco").data
    without_genome = settings.model_copy(update={"train": settings.train[:2]})
    assert Corpus.open(prepare_corpus(without_genome, tmp_path / "corpus", 336)).images().coco_ids == {3}
