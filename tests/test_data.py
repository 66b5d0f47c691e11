import json
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import picture
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO

from deixis.data.corpus import Corpus, DataSettings, prepare_corpus
from deixis.data.feature_cache import EncoderFeed, FeatureCache
from deixis.data.loader import open_record_image
from deixis.data.masks import decode_mask
from deixis.data.schedule import Schedule
from deixis.data.sources import find_label_files, read_records
from deixis.data.tasks import TASKS, SampleMaker, count_available
from deixis.model import DeixisError
from deixis.model.conversation import Mention

NAMES = ["dog", "hot dog", "person", "cup"]


@pytest.fixture
def coco(tmp_path):
    for name in "ab":
        picture(40, 30).save(tmp_path / f"{name}.png")
    return {
        "images": [{"id": i, "file_name": f"{name}.png", "width": 40, "height": 30} for i, name in enumerate("ab")],
        "categories": [{"id": 10 * i, "name": name} for i, name in enumerate(NAMES)],
        "annotations": [
            {
                "id": 1,
                "image_id": 0,
                "category_id": 0,
                "bbox": [2, 4, 10, 6],
                "segmentation": [[2, 4, 12, 4, 12, 10, 2, 10]],
            },
            {"id": 2, "image_id": 0, "category_id": 20, "bbox": [20, 5, 30, 10]},
            {"id": 3, "image_id": 0, "category_id": 20, "bbox": [0, 0, 5, 5], "iscrowd": 1},
            {"id": 4, "image_id": 1, "category_id": 10, "bbox": [1, 1, 5, 5], "segmentation": []},
            {"id": 5, "image_id": 0, "caption": "A Dog eats a hot dog,\n watched by dogs. "},
        ],
    }


def read(folder, content, encode=str.encode):
    (folder / "labels.json").write_bytes(encode(json.dumps(content, indent=1)))
    vocabularies = []
    return read_records([folder / "labels.json"], None, vocabularies), vocabularies


def make(record, vocabulary, epoch=0, **quotas):
    return SampleMaker(record, vocabulary, (0, 0), epoch, masks=9, snaps=False).make(quotas)


def mentions(samples):
    return [part for one in samples for part in one.conversation[0].answer if isinstance(part, Mention)]


def test_coco_boxes_masks_and_captions(tmp_path, coco):
    (first, _), vocabularies = read(tmp_path, coco)
    assert [one["box"] for one in first["objects"]] == [[2, 4, 12, 10], [20, 5, 40, 15], [0, 0, 5, 5]]
    mask = decode_mask(first["objects"][0]["mask"], (40, 30))
    assert mask[4:10, 2:12].all() and mask.sum() == 60 and first["objects"][1]["mask"] is None
    assert first["captions"] == ["A Dog eats a hot dog, watched by dogs."]
    assert vocabularies == [["dog", "hot dog", "person"]]


def test_a_file_saved_on_windows_reads_the_same(tmp_path, coco):
    clean = read(tmp_path, coco)
    coco["images"][0]["file_name"] = ".\\a.png"
    assert read(tmp_path, coco, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")) == clean


@pytest.mark.parametrize(
    "table, change, cause",
    [
        ("annotations", {"category_id": 7}, "annotation 1: category_id 7"),
        ("annotations", {"image_id": 7}, "annotation 1: image_id 7"),
        ("annotations", {"bbox": [1, 2, 3]}, "annotation 1: bbox"),
        ("annotations", {"bbox": [50, 2, 3, 3]}, "annotation 1: bbox .* 40 x 30"),
        ("annotations", {"segmentation": {"size": [40, 30], "counts": [1200]}}, "annotation 1: the mask's size"),
        ("annotations", {"segmentation": {"size": [30, 40], "counts": [5]}}, "annotation 1: the mask's runs"),
        ("images", {"file_name": "lost.png"}, r"image 0: lost\.png is not in"),
        ("images", {"id": 1}, "image 1: two images"),
    ],
)
def test_bad_coco_records_are_named(tmp_path, coco, table, change, cause):
    coco[table][0] |= change
    with pytest.raises(DeixisError, match=rf"labels\.json: {cause}"):
        read(tmp_path, coco)


def test_labels_for_another_orientation_are_refused(tmp_path, coco):
    picture(30, 40).save(tmp_path / "a.png")
    with pytest.raises(DeixisError, match="EXIF"):
        open_record_image(read(tmp_path, coco)[0][0])


def chat(*texts, **more):
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)], **more}


def test_llava_conversations_are_merged_by_image(tmp_path, coco):
    entries = [
        chat("<image>\nA?", "B", "C?", "D", image="a.png"),
        chat("Hi", "Ho"),
        chat("E?\n<image>", "F", image="a.png"),
    ]
    (pictured, text_only), _ = read(tmp_path, entries)
    assert [[exchange["question"] for exchange in one] for one in pictured["chats"]] == [["A?", "C?"], ["E?"]]
    assert text_only["image"] is None
    for entry, cause in [
        (chat("A", "B", "C"), "no answer"),
        (chat("A", " "), "empty answer"),
        (chat("<image>\nA", "B"), "no image"),
    ]:
        with pytest.raises(DeixisError, match=rf"record 4 \(id x\): .*{cause}"):
            read(tmp_path, [*entries, entry | {"id": "x"}])


def test_a_crowd_is_neither_found_nor_absent(tmp_path, coco):
    (record, _), (vocabulary,) = read(tmp_path, coco)
    assert [(one.phrase, len(one.targets)) for one in mentions(make(record, vocabulary, locate=9, absent=9))] == [
        ("dog", 1),
        ("hot dog", 0),
    ]


def test_only_certain_phrases_of_a_caption_are_grounded(tmp_path, coco):
    (record, _), (vocabulary,) = read(tmp_path, coco)
    assert [one.phrase for one in mentions(make(record, vocabulary, grounded_caption=1))] == ["Dog"]


def test_samples_match_their_counts_and_all_get_their_turn(photographs):
    vocabularies = []
    for record in read_records(find_label_files(photographs)[0], None, vocabularies):
        counts, vocabulary = count_available(record, vocabularies), vocabularies[0] if record["objects"] else []
        for task in TASKS:
            assert len(make(record, vocabulary, **{task: 99})) == counts[task]
        asked = {
            one.phrase
            for epoch in range(counts["locate"])
            for one in mentions(make(record, vocabulary, epoch, locate=1))
        }
        assert asked == {one["name"] for one in record["objects"]}


@given(st.lists(st.integers(0, 7), min_size=1, max_size=9).filter(any), st.integers(1, 12), st.integers(1, 5))
def test_steps_hold_exactly_their_batch_on_any_number_of_ranks(counts, batch, ranks):
    schedule, seen = Schedule(np.array(counts), batch, 2 * sum(counts), seed=1), Counter()
    for step in reversed(range(schedule.steps)):
        visits = [visit for rank in range(ranks) for visit in schedule.share(step, rank, ranks)]
        samples = [(visit.epoch, visit.record, i) for visit in visits for i in range(visit.start, visit.stop)]
        assert len(samples) == min(batch, schedule.samples - step * batch)
        seen.update(samples)
    assert seen == Counter((epoch, record, i) for epoch in (0, 1) for record, n in enumerate(counts) for i in range(n))


def images_of(folder, **settings):
    corpus = Corpus.open(prepare_corpus(DataSettings(**settings), folder))
    return [
        {image.rpartition("/")[2] for image in table["image"] if image} for table in (corpus.train, corpus.validation)
    ]


def test_splits_never_share_an_image(tmp_path, photographs):
    labels, chats = str(photographs / "train.json"), str(photographs / "chat.json")
    assert images_of(tmp_path, train=[str(photographs)])[1] == {"camera.png", "rocket.jpg"}
    train, validation = images_of(tmp_path, train=[labels, chats], validation_share=0.4)
    assert (len(train), len(validation), len(train | validation)) == (3, 2, 5)
    assert images_of(tmp_path, train=[chats], validation=[labels], max_validation_images=1)[0] == set()
    assert images_of(tmp_path, train=[labels], validation_share=0)[1] == set()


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


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_real_coco_agrees_with_pycocotools(real_data):
    path = real_data / "coco/annotations/instances_val.json"
    reference, records = COCO(path), read_records([path], None, [])
    assert len(records) == len(reference.imgs)
    for record, image_id in zip(records, reference.imgs, strict=True):
        for one, note in zip(record["objects"], reference.imgToAnns[image_id], strict=True):
            assert np.array_equal(decode_mask(one["mask"], record["size"]), reference.annToMask(note))
