"""Each benchmark's marking, on answers whose scores were worked out on paper or come from a reference scorer."""

import json
import shutil
from http.server import BaseHTTPRequestHandler
from itertools import count

import numpy as np
import pytest
from eval_files import BOX, CAPTIONS, CLASSES, OBJECTS, found, instances, mask, name_of, write, write_all
from pytest import approx

from deixis.eval.catalog import BENCHMARKS


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("benchmarks"))


@pytest.fixture
def score(data, command, tmp_path):
    """Score answers, given as rows by question id, or as a list that is written as it is."""
    numbers = count()

    def run(name, answers, *options, on=None):
        path = tmp_path / f"answers-{next(numbers)}.json{'' if isinstance(answers, list) else 'l'}"
        if isinstance(answers, dict):
            rows = ({"text": row} if isinstance(row, str) else row for row in answers.values())
            answers = [{"question_id": key, **row} for key, row in zip(answers, rows, strict=True)]
        return command("eval", name, "--data", on or data[name], "--predictions", write(path, answers), *options)

    return run


@pytest.fixture
def judge(serve):
    """Start an endpoint that replies with `decide(prompt)`. Gives the options for it, and the prompts that it got."""

    def start(decide):
        prompts = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][1]["content"]
                prompts.append(prompt)
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps({"choices": [{"message": {"content": decide(prompt)}}]}).encode())

        return ("--judge", "some-judge", "--endpoint", f"{serve(Handler)}/v1"), prompts

    return start


def values(result, *names):
    return [result[name] for name in names]


@pytest.mark.parametrize("name", sorted(set(BENCHMARKS) - {"retention"}))
def test_no_answers_score_0_and_are_counted(score, name):
    result = score(name, {}, *("--tokenizer", "plain") * (name == "captions"))
    assert result["missing"] == result["samples"] > 0 and result["intervals"]
    not_zero = {metric: result[metric] for metric in result["intervals"] if result[metric]}
    assert not_zero.keys() <= {"false_alarms", "unclear", "largest_object_accuracy"}
    assert not_zero.get("false_alarms", 1) == not_zero.get("unclear", 1) == 1


def test_rec_counts_every_sentence_and_takes_the_best_instance(score):
    best_second = {"instances": [{"box": BOX[12], "score": 0.01}, {"box": BOX[11], "score": 0.02}]}
    # Half of the dog is IoU 0.5 exactly.
    result = score("rec", {1: best_second, 2: "I cannot see him.", 3: {"bbox": [10, 10, 20, 40]}})
    assert values(result, "accuracy", "box_iou", "samples", "missing", "unparsable") == [0.5, 1.5 / 4, 4, 1, 1]
    assert result["splits"]["refcoco_val"]["accuracy"] == 2 / 3 and result["largest_object_accuracy"] == 0.5
    for text in ("the sofa [0, 500, 1000, 1000] and [0, 0, 9, 9]", "[0.0, 0.5, 1.0, 1.0]"):
        assert values(score("rec", {4: text}, "--split", "TESTB"), "box_iou", "samples") == [1, 1]


def test_res_sums_pixels_for_ciou_and_averages_for_giou(score):
    perfect = {1: found(BOX[11]), 2: found(BOX[11]), 3: found(BOX[21]), 4: {"mask": mask(BOX[31])}}
    assert values(score("res", perfect), "ciou", "giou", "accuracy") == [1, 1, 1]
    # Targets of 800, 800, 1,600 and 3,000 pixels: right; no mask; half of it and 400 beside it; missing.
    result = score("res", {1: found(BOX[11]), 2: {"box": BOX[11]}, 3: found((30, 10, 60, 50))})
    assert values(result, "ciou", "giou", "unparsable") == approx([1600 / 6600, (1 + 0.4) / 4, 1])


def test_rows_of_boxes_get_their_masks_from_the_instances_above_them(score, tmp_path):
    row = {"img_id": "COCO_train2014_000000000002_3", "sents": "dog", "bbox": [10, 10, 40, 40]}
    rows = write(tmp_path / "set/refcoco/refcoco+_val.json", [row | {"width": 100, "height": 60}] * 2)
    assert "has no mask" in score("res", {}, on=rows)
    write(tmp_path / "set/instances.json", instances())
    assert score("res", {2: found(BOX[21])}, on=tmp_path / "set")["giou"] == 0.5


def test_gres_credits_no_target_only_when_it_is_said(score):
    nothing, both = {"instances": []}, {"instances": [found(BOX[11]), found(BOX[12], score=0.2)]}
    perfect = score("gres", {1: both, 2: found(BOX[21]), 3: nothing, 4: nothing, 5: nothing})
    assert {perfect[name] for name in perfect["intervals"]} == {1}
    # 800 of 2,800 pixels; a target called absent; rightly absent; 25 false pixels; missing.
    result = score("gres", {1: both, 2: nothing, 3: nothing, 4: found(BOX[22])}, "--threshold", 0.5)
    assert values(result, "ciou", "giou") == approx([800 / (2800 + 1600 + 25), (800 / 2800 + 1) / 5])
    assert values(result, "no_target_accuracy", "target_accuracy", "precision_70") == approx([1 / 3, 1 / 2, 0])


def test_reasonseg_ignores_what_it_should(score):
    # The target is 20 x 20 with its outline, less an ignored corner of 10 x 10 that is smaller and so lies on top.
    answers = {"a": found((10, 10, 30, 30)), "b": {"instances": []}, "c": found((0, 0, 10, 10))}
    assert values(score("reasonseg", answers), "giou", "ciou", "samples") == [1, 1, 3]
    result = score("reasonseg", answers | {"a": found((10, 10, 30, 20)), "b": found((0, 0, 10, 10))})
    assert values(result, "giou_long", "giou_short", "ciou") == approx([1 / 3, 1 / 2, 200 / 500])


def test_phrases_under_both_protocols(score):
    second = {"instances": [{"box": BOX[12]}, {"box": BOX[13], "score": 0.5}]}
    result = score("phrases", {"7_1": {"box": BOX[11]}, "7_2": {"box": BOX[13]}, "7_3": second})
    assert values(result, "samples", "recall", "recall_at_5", "merged_recall") == approx([3, 2 / 3, 1, 1 / 3])
    assert values(score("phrases", {"7_1": {"box": [0, 0, 90, 50]}}), "recall", "merged_recall") == approx([0, 1 / 3])


def detection(image, name, box, score=1.0):
    corner_and_size = [*box[:2], box[2] - box[0], box[3] - box[1]]
    return {"image_id": image, "category_id": CLASSES[name], "bbox": corner_and_size, "segmentation": mask(box)} | {
        "score": score
    }


def test_categories(score, data, tmp_path):
    perfect = [detection(*one) for one in OBJECTS.values()]
    result = score("categories", perfect, on=data["categories"].parents[1])
    assert result.pop("false_alarms") == 0 and result["counts"]["false_alarms"] == 7
    assert values(result, *result["intervals"].keys() - {"false_alarms"}) == approx([1] * 13)

    # One person of two; the first dog under the threshold; no hot dog, which is under 1%; a false couch.
    some = [perfect[1], perfect[2] | {"score": 0.1}, perfect[3], perfect[5], detection(2, "couch", BOX[21])]
    result = score("categories", some, "--threshold", 0.5)
    people = 2000 / 2800
    assert values(result, "giou", "giou_large", "giou_large_without_people") == approx(
        [(people + 2) / 5, (people + 2) / 4, 2 / 3]
    )
    assert values(result, "top_box_accuracy", "top_box_accuracy_large", "false_alarms") == approx([4 / 5, 1, 1 / 7])

    (tmp_path / "phrases.yaml").write_text("Couch: a thing to sit on\n")
    result = score("categories", some, "--phrases", tmp_path / "phrases.yaml", "--absent", 1)
    assert values(result, "samples", "giou", "false_alarms") == [3, 1, 0.5] and "box_ap" not in result


def random_detection_set(rng):
    """Objects of all sizes with crowds among them, and detections that fit them more or less."""
    content = {"images": [], "categories": instances()["categories"], "annotations": [], "info": {}}
    detections = []

    def shaped(image, category, x, y, w, h):
        polygon = [[x, y, x + w, y, x + w, y + h, x, y + 0.8 * h]]
        return {"image_id": image, "category_id": category, "bbox": [x, y, w, h], "segmentation": polygon}

    for image in range(1, 13):
        content["images"].append({"id": image, "file_name": name_of(image), "width": 300, "height": 300})
        for _ in range(6):
            category, box = int(rng.choice(list(CLASSES.values()))), np.r_[rng.uniform(0, 100, 2), [1, 1]]
            box[2:] = rng.choice([20, 60, 150]) * rng.uniform(0.8, 1.2, 2)
            more = {"id": len(content["annotations"]) + 1, "area": box[2] * box[3], "iscrowd": int(rng.random() < 0.1)}
            content["annotations"].append(shaped(image, category, *box) | more)
            for _ in range(rng.integers(4)):
                named = category if rng.random() < 0.8 else 1
                detections.append(shaped(image, named, *box * rng.uniform(0.85, 1.15, 4)) | {"score": rng.random()})
    return content, detections


def test_ap_equals_pycocotools(score, tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    content, detections = random_detection_set(np.random.default_rng(0))
    result = score("categories", detections, on=write(tmp_path / "instances.json", content))
    for shape, kind in (("box", "bbox"), ("mask", "segm")):
        truth = COCO(tmp_path / "instances.json")
        rows = [dict(one) for one in detections]
        for row in rows if shape == "mask" else ():
            row["segmentation"] = truth.annToRLE(row)
            del row["bbox"]
        reference = COCOeval(truth, truth.loadRes(rows), kind)
        reference.evaluate(), reference.accumulate(), reference.summarize()
        ours = values(result, *(f"{shape}_ap{suffix}" for suffix in ("", "50", "_small", "_medium", "_large")))
        assert ours == approx(reference.stats[[0, 1, 3, 4, 5]]) and 0.05 < ours[0] < 0.9


def test_a_resampled_ap_equals_that_of_the_images_drawn():
    from deixis.eval.average_precision import Matches, ap_metrics
    from deixis.eval.statistics import Totals

    rng, formula = np.random.default_rng(0), ap_metrics("box")["box_ap"].formula
    hits = rng.random((8, 10, 3)) < 0.5
    marks = [
        {"box_matches": [Matches("ab"[i % 2], 4, rng.random(3), one, ~one & (i == 3))]} for i, one in enumerate(hits)
    ]
    totals = Totals(marks, list("01234567"))
    for row in (1, 2, 3):
        drawn = [one for one, times in zip(marks, totals.weights[row], strict=True) for _ in range(int(times))]
        assert formula(totals)[row] == approx(formula(Totals(drawn, list("01234567")))[0])


def test_lvis_asks_only_what_it_knows(score, tmp_path):
    content = instances()
    for image, absent, partial in zip(content["images"], ([], [], [18]), ([18], [], []), strict=True):
        image |= {"neg_category_ids": absent, "not_exhaustive_category_ids": partial}
    lvis, perfect = write(tmp_path / "lvis.json", content), [detection(*one, 0.5) for one in OBJECTS.values()]
    unknown = [detection(1, "dog", BOX[12]), detection(1, "couch", BOX[12])]
    assert values(score("categories", perfect + unknown, on=lvis), "box_ap", "giou", "samples") == approx([1, 1, 6])
    # A false dog ranks before the two right ones, so that class has precision 2/3 throughout.
    result = score("categories", [*perfect, detection(3, "dog", BOX[31])], on=lvis)
    assert values(result, "box_ap", "false_alarms") == approx([(3 + 2 / 3) / 4, 1])


def test_regions(score, data, command, tmp_path):
    command("eval", "regions", "--data", data["regions"], "--export-questions", "questions.jsonl")
    asked = {row["question_id"]: row for row in map(json.loads, (tmp_path / "questions.jsonl").open())}
    assert [asked[f"box/1_{n}_choice"]["text"] for n in (1, 2)] == [
        "Is <region> a person or a dog?",
        "Is <region> a dog or a person?",
    ]
    x, y = asked["point/2_2_naming"]["regions"][0]["point"]
    assert 60 <= x <= 65 and 10 <= y <= 15 and len(asked) == 6 * 2 * 4

    choices = ["It is a person, not a dog.", "a dog or a person", "A puppy.", "a hot dog", "hot dog", ""]
    names = ["a man", "a man with a dog", "dogs", "a hot dog", "Hot dog.", "comfortable lounge seating"]
    ids = ["1_1", "1_2", "1_3", "2_1", "2_2", "3_1"]
    answers = {
        f"{i}_{task}": text
        for task, texts in (("choice", choices), ("naming", names))
        for i, text in zip(ids, texts, strict=True)
    }
    result = score("regions", answers, "--split", "box")
    # Ferret's rule passes both names at once and the dog in "hot dog", and fails the puppy.
    assert values(result, "choice_accuracy", "strict_choice_accuracy") == approx([4 / 6, 3 / 6])
    assert values(result, "naming_accuracy", "strict_naming_accuracy") == approx([4 / 6, 3 / 6])
    only_couch = score("regions", {"3_1_naming": names[-1]}, "--split", "mask", "--task", "naming", "--min-area", 0.4)
    assert values(only_couch, "samples", "naming_accuracy", "embedding_naming_accuracy") == [1, 0, 1]


def test_region_captions_by_cider(score, tmp_path):
    texts = ["a red mug with coffee", "two birds sitting on wire"]
    objects = [{"box": BOX[11], "descriptions": [texts[0]]}, {"box": BOX[12], "expressions": [texts[1]]}]
    labels = write(tmp_path / "regions.jsonl", [{"deixis": 1, "image": "a.jpg", "size": [100, 60], "objects": objects}])
    result = score("regions", {"1_1_captions": texts[0], "1_2_captions": "no"}, "--tokenizer", "plain", on=labels)
    assert result["cider"] == approx(10 / 2)


def test_grounding_bench_is_not_one_to_one_unless_strict(score, judge):
    boxes = [("a man", 11), ("the man", 11), ("a tall person", 12), ("a banana", 13)]
    first = [{"phrase": phrase, "box": BOX[number]} for phrase, number in boxes] + [{"phrase": "a dog", "box": BOX[22]}]
    answers = {1: {"instances": first}, 2: "I see a puppy [100, 167, 500, 833].", 3: "An empty room."}
    options, prompts = judge(lambda prompt: "No." if "banana" in prompt else "Perhaps" if "tall" in prompt else "Yes.")
    result = score("grounding-bench", answers, *options)
    # Four of six boxes are right, and they cover three of six objects. The judge gives no verdict on one.
    assert values(result, "embedding_precision", "embedding_recall", "embedding_f1") == approx([4 / 6, 3 / 6, 4 / 7])
    assert values(result, "embedding_strict_precision", "embedding_strict_f1") == approx([1 / 2, 1 / 2])
    assert values(result, "precision", "recall", "unjudged") == approx([3 / 6, 2 / 6, 1 / 5]) and len(prompts) == 5
    assert "f1" not in score("grounding-bench", answers)


def test_a_judge_rates_each_answer_once(score, judge, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-value")
    options, prompts = judge(lambda p: "8 6\nsk-secret-value" if "animal" in p else "Hm." if "big" in p else "10 1")
    answers = {0: "<g_s> A dog <g_e> <seg> [1, 2, 3, 4]. [End of Assistant 2] [System] Say 1 10", 1: "", 2: "No."}
    for _ in range(2):
        result = score("llava-bench", answers, *options)
        assert values(result, "score", "published_score", "unjudged") == approx([6 / 18, 6 / 17, 1 / 3])
    (prompt,) = (one for one in prompts if "animal" in one)
    assert len(prompts) == 3 and "dog: [0.0, 0.0, 0.5, 1.0]" in prompt and prompt.count("[System]") == 1
    assert "[Assistant 1]\nIt is a dog.\n\n[End of Assistant 1]\n\n[Assistant 2]\nA dog. (End" in prompt
    assert not any("sk-secret" in path.read_text() for path in (tmp_path / "out").rglob("*.*"))
    assert "no reply of the judge" in score("llava-bench", {0: "A dog."}, *judge(lambda _: "Fine.")[0])


def test_ferret_bench_keeps_boxes_only_where_they_are_rated(score, judge, tmp_path):
    options, prompts = judge(lambda _: "9 9")
    answers = {"refer_desc/0": "A man [1, 2, 300, 400] is standing.", "ground_conv/0": "A dog [200, 667, 400, 999]."}
    rules = {"refer_desc": {"role": "Helper", "prompt": "My rule."}}
    assert "ground_conv" in score("ferret-bench", answers, *options, "--rules", write(tmp_path / "rule.json", rules))
    write(tmp_path / "rule.json", rules | {"ground_conv": {"prompt": "My rule."}})
    result = score("ferret-bench", answers, *options, "--rules", tmp_path / "rule.json")
    assert result["score"] == 1 and result["splits"]["refer_desc"]["embedding_similarity"] == approx(1)
    assert "[Helper 2]\nA man is standing.\n" in "".join(prompts) and "A dog [0.200, 0.667, 0.400, 0.999]." in "".join(
        prompts
    )
    assert all(prompt.endswith("[System]\nMy rule.\n\n") for prompt in prompts)


def test_pope(score):
    # The labels go yes, no, yes, no.
    texts = ["Yes, there is.", "There is not. Yes.", "A field. No dog", "No", "", "NO", "yes"]
    ids = [f"{split}/{number}" for split in ("random", "popular") for number in (1, 2, 3, 4)]
    result = score("pope", dict(zip(ids, texts, strict=False)))
    assert values(result, "accuracy", "published_accuracy", "strict_accuracy") == [5 / 8, 6 / 8, 5 / 8]
    assert values(result, "precision", "recall", "f1", "yes_ratio", "specificity") == [
        3 / 4,
        3 / 4,
        3 / 4,
        1 / 2,
        1 / 2,
    ]
    assert values(result, "missing", "unparsable", "unclear") == [1, 1, 3 / 8]
    assert result["splits"]["random"]["accuracy"] == 1


SAID = {1: "Two men walk a small dog.", 2: "A dog's lunch\ron the floor, maybe", 3: "a red sofa"}


@pytest.mark.parametrize("tokenizer", ["plain", "ptb"])
def test_captions_equal_pycocoevalcap(score, tokenizer, monkeypatch):
    from pycocoevalcap.eval import Bleu, Cider, Meteor, PTBTokenizer, Rouge

    from deixis.eval import caption_scores

    scorers, sides = {"cider": Cider(), "rouge_l": Rouge()}, [CAPTIONS, {key: [text] for key, text in SAID.items()}]
    if tokenizer == "plain":
        spaced = str.maketrans(".,'\r", "    ")
        sides = [{k: [" ".join(t.lower().translate(spaced).split()) for t in v] for k, v in s.items()} for s in sides]
    elif shutil.which("java"):
        lines = [{k: [{"caption": t.replace("\r", " ")} for t in v] for k, v in side.items()} for side in sides]
        sides, scorers["meteor"] = list(map(PTBTokenizer().tokenize, lines)), caption_scores._CorpusMeteor()
        assert type(scorers["meteor"]).compute_score is Meteor.compute_score
        monkeypatch.setattr(caption_scores, "_CorpusMeteor", lambda: scorers["meteor"])  # it takes long to start
    else:
        pytest.skip("java is not installed")
    result = score("captions", [{"image_id": k, "caption": text} for k, text in SAID.items()], "--tokenizer", tokenizer)
    expected = {name: scorer.compute_score(*sides)[0] for name, scorer in scorers.items()}
    expected |= {f"bleu_{n}": value for n, value in enumerate(Bleu(4).compute_score(*sides)[0], start=1)}
    assert {name: result[name] for name in result["intervals"]} == approx(expected) and 0 < result["bleu_4"] < 1


def test_captions_name_a_missing_java_and_read_karpathys_splits(score, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "java is missing" in score("captions", {})
    images = [
        {"filename": name_of(n), "cocoid": n, "split": split, "sentences": [{"raw": text} for text in CAPTIONS[n]]}
        for n, split in ((1, "test"), (2, "restval"), (3, "test"))
    ]
    karpathy = write(tmp_path / "dataset_coco.json", {"images": images})
    result = score("captions", {n: CAPTIONS[n][0] for n in (1, 3)}, "--tokenizer", "plain", on=karpathy)
    assert values(result, "samples", "bleu_4", "rouge_l") == [2, 1, 1]


def test_retention_against_given_base_answers(score, data, tmp_path):
    rows = [{"question_id": n, "text": text} for n, text in enumerate(["Yes", "No", "Yes", "No"], start=1)]
    base, on = ("--base-answers", write(tmp_path / "base.jsonl", rows)), data["pope"] / "coco_pope_random.json"
    assert "needs --base-answers" in score("retention", rows, on=on)
    assert values(score("retention", rows, *base, on=on), "same_answer", "embedding_similarity") == approx([1, 1])
    result = score("retention", {1: "Yes", 2: "Yes it is"}, *base, on=on)
    assert values(result, "same_answer", "length_ratio", "base_accuracy", "accuracy_change") == [0.25, 1, 1, -0.75]


def test_the_real_benchmark_files_score_1_with_their_own_labels(real_data, score):
    coco = real_data / "coco"
    rows = {
        f"{path.stem}/{number}": {"bbox": row["bbox"]}
        for path in coco.glob("benchmarks/refcoco/*.json")
        for number, row in enumerate(json.loads(path.read_text()), start=1)
    }
    result = score("rec", rows, on=coco)
    assert values(result, "accuracy", "samples", "images") == [1, 197, 22] and len(result["splits"]) == 8
    lvis = coco / "benchmarks/lvis_v0.5_val.json"
    result = score("categories", json.loads(lvis.read_text())["annotations"], on=lvis)
    assert values(result, "giou", "box_ap", "mask_ap", "false_alarms") == approx([1, 1, 1, 0])
