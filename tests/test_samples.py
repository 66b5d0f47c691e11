import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import picture, record_with
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from deixis.data.corpus import Corpus, DataSettings, prepare_corpus
from deixis.data.feature_cache import EncoderFeed, FeatureCache
from deixis.data.identity import ImageSet
from deixis.data.masks import encode_mask
from deixis.data.mirroring import mirror
from deixis.data.pointing import point_at
from deixis.data.records import TEMPLATED_KINDS, new_chat, new_exchange, new_object
from deixis.data.schedule import Schedule
from deixis.data.sources import read_records
from deixis.data.synthesis.templated import synthesize
from deixis.data.tasks import TASKS, SampleMaker, Sampling, count_available
from deixis.model.conversation import Mention


def make(record, visit=0, flips=False, tower_side=512, **quotas):
    return SampleMaker(record, Sampling(quotas, masks=9, flips=flips, tower_side=tower_side), (0, 0), visit).make()


def mentions(samples):
    return [part for one in samples for part in one.conversation[0].answer if isinstance(part, Mention)]


def test_a_crowd_is_neither_found_nor_absent():
    record = record_with(("dog", 1, 1, 9, 9), ("person", 20, 5, 40, 15), ("person", 0, 0, 5, 5), absent=["cat"])
    record["objects"][2]["crowd"] = True
    assert [(one.phrase, len(one.targets)) for one in mentions(make(record, locate=9, absent=9))] == [
        ("dog", 1),
        ("cat", 0),
    ]


def test_samples_match_their_counts_and_all_get_their_turn(photographs):
    made = Counter()
    for record in synthesize(
        read_records(photographs), TEMPLATED_KINDS, 2, 0, Counter(), lambda _, others: np.ones(len(others))
    ):
        counts = count_available(record, 192)
        for task in TASKS:
            assert len(make(record, flips=True, tower_side=192, **{task: 999})) == counts[task]
            made[task] += counts[task]
        asked = {one.phrase for visit in range(counts["locate"]) for one in mentions(make(record, visit, locate=1))}
        assert asked == {one["name"] for one in record["objects"]}
    assert all(made.values())


def test_flips_keep_pixels_boxes_masks_and_words_in_agreement():
    image, mask = Image.new("RGB", (100, 60)), np.zeros((60, 100), bool)
    mask[10:20, 5:30] = True
    image.paste("white", (5, 10, 30, 20))
    record = record_with(("cup", 5, 10, 30, 20), ("cup", 70, 30, 95, 50))
    record["objects"][0] |= {"mask": encode_mask(mask), "expressions": ["the leftmost cup"]}
    record["chats"] = [new_chat([new_exchange("Left?", ["On the left is ", ("the left cup", [0]), "."])], "relation")]
    sides = Counter()
    for visit in range(12):
        for sample in make(record, visit, flips=True, expression=1, grounded_chat=1):
            (mention,) = mentions([sample])
            (target,) = mention.targets
            assert np.array_equal(np.array(sample.view.apply(image))[..., 0] > 0, target.mask)
            side = "left" if target.box == (5, 10, 30, 20) else "right" if target.box == (70, 10, 95, 20) else None
            assert mention.phrase in (f"the {side}most cup", f"the {side} cup")
            sides[side] += 1
        assert not make(record, visit, locate=1)[0].view.mirrored
    assert len(sides) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"captions": ["The man left his cup."]},
        {"captions": ["A sign that says stop."]},
        {"absent": ["left shoe"]},
        {"chats": [new_chat([new_exchange("What is written?", ["Exit"])])]},
        {"objects": [new_object("cup", [1, 1, 9, 9]) | {"expressions": ["cup right next to the plate"]}]},
        {"objects": [new_object("cup", [1, 1, 9, 9]) | {"expressions": ["cup at 3 oclock"]}]},
    ],
)
def test_a_record_whose_words_might_turn_false_is_not_flipped(change):
    record = record_with(("cup", 1, 1, 9, 9))
    assert mirror(record) and mirror(record | change) is None


def test_clicks_and_scribbles_stay_on_a_hollow_object():
    ring = Image.new("1", (100, 60))
    ImageDraw.Draw(ring).ellipse((10, 5, 90, 55), outline=1, width=9)
    mask, rng, lengths = np.array(ring), np.random.default_rng(0), []
    for _ in range(30):
        for kind in ("point", "scribble"):
            points = point_at(new_object("ring", [10, 5, 90, 55], encode_mask(mask)), (100, 60), rng, kind).data
            assert mask[points[:, 1].astype(int), points[:, 0].astype(int)].all()
        lengths.append(np.linalg.norm(np.diff(points, axis=0), axis=1).sum())
    assert np.median(lengths) > 25


@given(
    st.lists(st.tuples(st.integers(0, 7), st.sampled_from([0.25, 1, 1, 2.5])), min_size=1, max_size=9),
    st.integers(1, 12),
    st.integers(1, 5),
)
def test_steps_hold_exactly_their_batch_in_the_weights_proportions(records, batch, ranks):
    counts, repeats = (np.array(column) for column in zip((1, 1), *records, strict=True))
    schedule, seen = Schedule(counts, batch, int(4 * counts @ repeats), 1, repeats), Counter()
    for step in reversed(range(schedule.steps)):
        visits = [visit for share in schedule.shares(step, ranks) for visit in share]
        samples = [(visit.record, visit.number, i) for visit in visits for i in range(visit.start, visit.stop)]
        assert len(samples) == min(batch, schedule.samples - step * batch)
        seen.update(samples)
    expected = (
        (at, visit, i) for at, n in enumerate(counts) for visit in range(int(4 * repeats[at])) for i in range(n)
    )
    assert seen == Counter(expected)


def prepare(folder, **settings):
    return Corpus.open(
        prepare_corpus(DataSettings.model_validate(json.loads(json.dumps(settings, default=str))), folder, 512)
    )


def names(table):
    return {image.rpartition("/")[2] for image in table["image"] if image}


def test_splits_never_share_an_image(tmp_path, photographs):
    labels, chats = photographs / "train.json", photographs / "chat.json"
    assert names(prepare(tmp_path, train=[photographs]).validation) == {"camera.png", "rocket.jpg"}
    corpus = prepare(tmp_path, train=[labels, chats], validation_share=0.4)
    assert (len(names(corpus.train)), len(names(corpus.validation) - names(corpus.train))) == (3, 2)
    assert not names(prepare(tmp_path, train=[chats], validation=[labels], max_validation_images=1).train)
    assert not len(prepare(tmp_path, train=[labels], validation_share=0).validation)


def test_evaluation_images_are_removed_from_every_source_by_id_and_by_content(tmp_path):
    for seed, name in enumerate(["000000000042.jpg", "7.jpg", "copy.jpg", "000000000043.jpg"]):
        picture(seed=seed).save(tmp_path / name)
    shutil.copy(tmp_path / "copy.jpg", tmp_path / "secret.jpg")
    images = [
        {"id": i, "file_name": name, "width": 90, "height": 50}
        for i, name in enumerate(["000000000042.jpg", "copy.jpg", "000000000043.jpg"])
    ]
    files = {
        "coco.json": {"images": images, "annotations": [{"image_id": i, "caption": "A."} for i in range(3)]},
        "image_data.json": [{"image_id": 7, "url": "7.jpg", "width": 90, "height": 50, "coco_id": 42}],
        "region_descriptions.json": [{"id": 7, "regions": []}],
        "refcoco.json": [
            {"img_id": "COCO_train2014_000000000042_1", "sents": "it", "bbox": [1, 1, 2, 2], "width": 90, "height": 50}
        ],
        "pope.json": {"question_id": 1, "image": "secret.jpg", "text": "Is it?", "label": "no"},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    train = [tmp_path / "coco.json", tmp_path / "region_descriptions.json"]
    corpus = prepare(tmp_path / "run", train=train, evaluation=[tmp_path / "refcoco.json", tmp_path / "pope.json"])
    assert (names(corpus.train), corpus.removed, corpus.images().coco_ids) == ({"000000000043.jpg"}, 3, {43})


def test_a_release_records_the_images_that_it_trained_on(tiny_release, photographs):
    trained = ImageSet.read(tiny_release / "trained_images.json")
    for record in (record for record in read_records(photographs) if record["image"]):
        assert (record in trained) == (record["split"] != "validation")
    assert len(trained.hashes) == 5


def test_weights_and_balance_set_how_often_an_image_comes(tmp_path):
    rows = []
    for index in range(10):
        picture(seed=index).save(tmp_path / f"{index}.png")
        rows.append(
            json.dumps(
                {
                    "deixis": 1,
                    "image": f"{index}.png",
                    "objects": [{"name": "dog" if index else "yak", "box": [1, 1, 9, 9]}],
                }
            )
        )
    (tmp_path / "a.jsonl").write_text("\n".join(rows[:9]))
    (tmp_path / "b.jsonl").write_text(rows[9])
    sources = [tmp_path / "a.jsonl", {"path": tmp_path / "b.jsonl", "weight": 0.5}]
    table = prepare(tmp_path / "run", train=sources, balance=0.4, validation_share=0).train
    assert {row["image"][-5]: row["repeats"] for row in table if row["repeats"] != 1} == {"0": 2, "9": 0.5}


def test_feature_cache_is_keyed_by_weights_and_keeps_to_its_budget(tmp_path, network):
    def encode(key, budget=1e9):
        loaded = EncoderFeed.of(network.tower, tmp_path).load(picture(), key)
        features = FeatureCache(tmp_path, budget, writers=1).encode(network.tower, [loaded], torch.device("cpu"))
        return loaded.features is not None, features

    (first_hit, computed), (second_hit, cached) = encode("a"), encode("a")
    assert (first_hit, second_hit) == (False, True) and torch.equal(computed, cached)
    assert [encode("b", budget=1.5 * computed.nbytes)[0] for _ in range(2)] == [False, False]
    next(network.tower.parameters()).add_(0.1)
    assert not encode("a")[0]
