"""Every layout is written by hand for one 40 x 30 photograph, with a dog in the same place."""

import json
import pickle

import datasets
import numpy as np
import pytest
from helpers import picture
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools.coco import COCO

from deixis.data.checking import check_labels
from deixis.data.images import open_record_image
from deixis.data.masks import check_mask, decode_mask, encode_mask
from deixis.data.readers.native import FEATURES, write_native
from deixis.data.sources import read_records
from deixis.model import DeixisError

SIZE, BOX, POLYGON = (40, 30), [2, 6, 12, 12], [2, 6, 12, 6, 12, 12, 2, 12]
DOG = np.zeros((30, 40), bool)
DOG[6:12, 2:12] = True
RUNS = {"size": [30, 40], "counts": [66, *[6, 24] * 9, 6, 858]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for seed, name in enumerate("ab"):
        picture(*SIZE, seed).save(tmp_path / f"images/{name}.jpg")
    return tmp_path


def write(path, content):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def coco(**dog):
    return {
        "images": [{"id": i + 1, "file_name": f"{name}.jpg", "width": 40, "height": 30} for i, name in enumerate("ab")],
        "categories": [{"id": 10 * i, "name": name} for i, name in enumerate(["dog", "hot dog", "unused"])],
        "annotations": [
            {"id": 1, "image_id": 1, "category_id": 0, "bbox": [2, 6, 10, 6], "segmentation": [POLYGON]} | dog,
            {"id": 2, "image_id": 2, "category_id": 10, "bbox": [20, 5, 30, 10]},
        ],
    }


def chat(*texts, **more):
    return {"conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)], **more}


def assert_dog(one, masked=True, name="dog"):
    assert one["name"] == name and one["box"] == pytest.approx(BOX) and not one["crowd"]
    assert np.array_equal(decode_mask(one["mask"], SIZE), DOG) if masked else one["mask"] is None


def links(turn):
    return [(turn["answer"][link["start"] : link["end"]], link["objects"]) for link in turn["links"]]


@pytest.mark.parametrize("shape", [[POLYGON], RUNS, json.loads(encode_mask(DOG)), [], None])
def test_coco_masks_in_every_form(folder, shape):
    first, second = read_records(write(folder / "l.json", coco(segmentation=shape)))
    assert_dog(first["objects"][0], masked=bool(shape))
    assert (first["absent"], second["absent"], second["objects"][0]["box"]) == (["hot dog"], ["dog"], [20, 5, 40, 15])


@given(arrays(bool, st.tuples(st.integers(1, 40), st.integers(1, 40))))
def test_compressed_runs_are_checked_as_pycocotools_writes_them(mask):
    assert np.array_equal(
        decode_mask(check_mask(json.loads(encode_mask(mask)), mask.shape[::-1]), mask.shape[::-1]), mask
    )


def test_cvats_crowds_are_masks_and_cocos_are_crowds(folder):
    content = coco(segmentation=RUNS, iscrowd=1)
    assert_dog(read_records(write(folder / "l.json", content))[0]["objects"][0])
    content["annotations"][1]["segmentation"] = [POLYGON]
    assert read_records(write(folder / "l.json", content))[0]["objects"][0]["crowd"]
    content["annotations"][0]["attributes"] = {"occluded": False}
    assert_dog(read_records(write(folder / "l.json", content))[0]["objects"][0])


@pytest.mark.parametrize(
    "name", ["C:\\Users\\me\\set\\images\\a.jpg", "images\\A.JPG", "/data/upload/3/0a1b2c3d-a.jpg", "../x/a.jpg"]
)
def test_names_from_another_machine_are_found(folder, name):
    content = coco()
    content["images"][0]["file_name"] = name
    (folder / "l.json").write_bytes(json.dumps(content, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_records(folder / "l.json")[0]["image"] == str(folder / "images/a.jpg")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("shape", [[POLYGON], RUNS])
def test_labels_made_before_exif_rotation_are_turned_with_the_image(folder, orientation, shape):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(DOG).convert("L").save(folder / "images/a.jpg", exif=exif, quality=100)
    record = read_records(write(folder / "l.json", coco(segmentation=shape)))[0]
    shown = np.array(open_record_image(record))[..., 0] > 127
    x1, y1, x2, y2 = map(int, record["objects"][0]["box"])
    assert shown.shape == (40, 30) and shown[y1:y2, x1:x2].sum() == 60 == (x2 - x1) * (y2 - y1)
    assert np.array_equal(decode_mask(record["objects"][0]["mask"], (30, 40)), shown)


@pytest.mark.parametrize(
    "table, change, cause",
    [
        ("annotations", {"category_id": 7}, "annotation 1: category_id 7"),
        ("annotations", {"image_id": 7}, "annotation 1: image_id 7"),
        ("annotations", {"bbox": [1, 2, 3]}, "annotation 1: bbox"),
        ("annotations", {"bbox": [50, 2, 3, 3]}, "annotation 1: the box .* 40 x 30"),
        ("annotations", {"segmentation": {"size": [40, 30], "counts": [1200]}}, "annotation 1: the mask's size"),
        ("annotations", {"segmentation": {"size": [30, 40], "counts": "PPPPo0"}}, "annotation 1: the mask's"),
        ("annotations", {"segmentation": [[1, 2, 3, 4, 1e9, 5]]}, "annotation 1: a polygon reaches"),
        ("images", {"file_name": "lost.png"}, r"image 1: lost\.png is not in"),
        ("images", {"file_name": "other/b.jpg"}, "image 2: .* both lead to"),
        ("images", {"width": 80}, "image 1: the labels are for a size of"),
    ],
)
def test_a_bad_record_stops_reading_and_is_listed_by_check(folder, table, change, cause):
    content = coco()
    content[table][0] |= change
    with pytest.raises(DeixisError, match=rf"l\.json: {cause}") as raised:
        read_records(write(folder / "l.json", content), folder / "images")
    report = check_labels(folder / "l.json", folder / "images")
    assert report["problems"] == [str(raised.value)] and report["objects"] == 1


def test_lvis_unlisted_is_not_absent(folder):
    content = coco()
    content["categories"][1]["name"] = "hot_dog"
    for image, negatives in zip(content["images"], ([20], []), strict=True):
        image |= {"coco_url": f"http://host/val2017/{image.pop('file_name')}", "neg_category_ids": negatives}
    content["images"][1]["not_exhaustive_category_ids"] = [10]
    first, second = read_records(write(folder / "l.json", content))
    assert (first["absent"], second["absent"], second["partial"]) == (["unused"], [], ["hot dog"])


@pytest.mark.parametrize("name", ["refs(unc).p", "refs.json"])
def test_refcoco(folder, name):
    write(folder / "instances.json", coco())
    references = [
        {"ref_id": i, "ann_id": i, "image_id": i, "split": split, "sentences": [{"sent": "left  dog"}, {"sent": "pup"}]}
        for i, split in [(1, "train"), (2, "testA")]
    ]
    (folder / name).write_bytes(pickle.dumps(references, 0) if name.endswith(".p") else json.dumps(references).encode())
    first, second = read_records(folder / name)
    assert_dog(first["objects"][0])
    assert (first["objects"][0]["expressions"], first["split"], second["split"]) == (
        ["left dog", "pup"],
        "train",
        "test",
    )


def test_a_pickle_that_holds_code_is_refused_unrun(folder):
    class Payload:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    (folder / "refs(unc).p").write_bytes(pickle.dumps([Payload()]))
    with pytest.raises(DeixisError, match="only plain"):
        read_records(folder)
    assert not (folder / "ran").exists()


def test_flickr30k_entities(folder):
    write(
        folder / "Sentences/a.txt",
        "[/EN#5/animals/other A dog] chases [/EN#0/notvisual nothing] in [/EN#6/scene a park] .\r\n\r\n",
    )
    box = "<bndbox><xmin>3</xmin><ymin>7</ymin><xmax>12</xmax><ymax>12</ymax></bndbox>"
    objects = f"<object><name>5</name><name>9</name>{box}</object><object><name>6</name><scene>1</scene></object>"
    write(
        folder / "Annotations/a.xml",
        f"<annotation><size><width>40</width><height>30</height></size>{objects}</annotation>",
    )
    (record,) = read_records(folder)
    assert_dog(*record["objects"], masked=False, name=None)
    assert record["captions"] == ["A dog chases nothing in a park."]
    assert links(record["chats"][0]["turns"][0]) == [("A dog", [0])]


@pytest.mark.parametrize("key", ["id", "image_id"])
def test_visual_genome(folder, key):
    write(
        folder / "image_data.json",
        [{"image_id": 4, "url": "https://host/VG_100K/a.jpg", "width": 40, "height": 30, "coco_id": 77}],
    )
    region = {"region_id": 1, "phrase": " a brown dog", "x": 2, "y": 6, "width": 10, "height": 6}
    write(folder / "region_descriptions.json", [{key: 4, "regions": [region, region | {"width": 99}]}])
    (record,) = read_records(folder)
    assert_dog(record["objects"][0], masked=False, name=None)
    assert (record["objects"][1]["box"][2], record["objects"][0]["descriptions"], record["coco_id"]) == (
        40,
        ["a brown dog"],
        77,
    )


def test_llava_conversations(folder):
    entries = [
        chat("<image>\nA?", "B", "C?", "D", image="a.jpg"),
        chat("Hi", "Ho"),
        chat("E?\n<image>", "F", image="a.jpg"),
    ]
    pictured, text_only = read_records(write(folder / "l.json", entries))
    assert [[turn["question"] for turn in one["turns"]] for one in pictured["chats"]] == [["A?", "C?"], ["E?"]]
    assert text_only["image"] is None
    for entry, cause in [
        (chat("A", "B", "C"), "no answer"),
        (chat("A", " "), "empty answer"),
        (chat("<image>\nA", "B"), "no image"),
    ]:
        with pytest.raises(DeixisError, match=rf"record 4 \(id x\): .*{cause}"):
            read_records(write(folder / "l.json", [*entries, entry | {"id": "x"}]))


def test_llava_grounding_chat(folder):
    write(folder / "instances_train2017_gvc.json", coco())
    answer = "<g_s> A dog <g_e> <seg> under <g_s> the sky <g_e> <seg> ."
    entries = [
        chat("<image>\nWhat? (with grounding)", answer, id="000000000001", gd_ls=[[1], None]),
        chat("<image>\nHi", "Ho", "What is <obj>?", "A dog.", id=1, q_gd_ls=[None, [1]]),
    ]
    (record,) = read_records(write(folder / "chat.json", entries))
    (grounded,), (_, pointed) = (one["turns"] for one in record["chats"])
    assert (grounded["question"], grounded["answer"], links(grounded)) == (
        "What?",
        "A dog under the sky.",
        [("A dog", [0])],
    )
    assert (pointed["question"], pointed["regions"][0]["object"]) == ("What is <region>?", 0)
    for wrong, cause in [([[1]], "1 entries for 2"), ([[2], None], "annotation 2")]:
        with pytest.raises(DeixisError, match=cause):
            read_records(write(folder / "chat.json", [entries[0] | {"gd_ls": wrong}]))


def test_ferret_conversations(folder):
    texts = (
        "<image>\nWhat is near <bbox_location0>?",
        "It is near two small dogs <bbox_location0> <bbox_location1> on grass.",
    )
    entry = chat(*texts, image="a.jpg", image_w=40, image_h=30, box_x1y1x2y2=[[[20, 1, 30, 9]], [BOX, [0, 0, 5, 5]]])
    (record,) = read_records(write(folder / "l.json", [entry]))
    (turn,) = record["chats"][0]["turns"]
    assert (turn["question"], turn["regions"][0]["points"]) == ("What is near <region>?", [20, 1, 30, 9])
    assert (turn["answer"], links(turn)) == ("It is near two small dogs on grass.", [("two small dogs", [0, 1])])
    assert record["objects"][0]["box"] == BOX


def test_vqa_questions_join_their_answers_by_id(folder):
    questions = [{"question_id": i, "image": "a.jpg", "text": text} for i, text in enumerate(["Where?", "Why?"])]
    write(folder / "question.jsonl", "\n\n".join(map(json.dumps, questions)))
    write(folder / "answer.jsonl", {"question_id": 0, "text": "The dog [0.05, 0.2, 0.3, 0.4] is left."})
    for path in (folder, folder / "question.jsonl", folder / "answer.jsonl"):
        (record,) = read_records(path)
        assert_dog(*record["objects"], masked=False, name=None)
        assert (links(record["chats"][0]["turns"][0]), record["questions"]) == ([("The dog", [0])], ["Why?"])


@pytest.mark.parametrize("names", [("data.yaml", "names: {0: cat, 1: dog}"), ("classes.txt", "cat\r\ndog\r\n")])
def test_yolo(folder, names):
    write(folder / names[0], names[1])
    write(folder / "labels/a.txt", "1 0.175 0.3 0.25 0.2\n\n1 0.05 0.2 0.3 0.2 0.3 0.4 0.05 0.4\n")
    first, background = read_records(folder)
    assert_dog(first["objects"][0], masked=False)
    assert_dog(first["objects"][1])
    assert (background["objects"], background["absent"]) == ([], ["dog"])
    write(folder / "labels/b.txt", "1 20 10 5 5\n2 .5 .5 .1 .1\n1 .5 .5")
    problems = check_labels(folder)["problems"]
    assert [("shares" in problems[0]), ("class 2" in problems[1]), ("b.txt: line 3" in problems[2])] == [True] * 3


def test_yolo_splits_follow_their_folders(tmp_path):
    for split in ("train", "valid"):
        write(tmp_path / split / "labels/a.txt", f"0 0.5 0.5 0.5 {0.2 if split == 'train' else 0.4}")
        (tmp_path / split / "images").mkdir()
        picture(*SIZE).save(tmp_path / split / "images/a.png")
    found = [(one["split"], one["image"].split("/")[-3], one["objects"][0]["box"][1]) for one in read_records(tmp_path)]
    assert found == [("train", "train", 12), ("validation", "valid", 9)]


def test_cvat(folder):
    shapes = """<box label="dog" xtl="2" ytl="6" xbr="12" ybr="12"/>
        <box label="dog" xtl="4" ytl="4" xbr="10" ybr="14" rotation="90"/>
        <polygon label="dog" points="2,6;12,6;12,12;2,12"/>
        <mask label="dog" rle="11, 10, 1, 10, 1, 10, 1, 10, 1, 10, 1, 10, 1" left="2" top="5" width="11" height="7"/>
        <ellipse label="ball" cx="20" cy="15" rx="8" ry="4"/>"""
    second = '<image name="b.jpg" width="40" height="30"><points label="ball" points="1,1"/></image>'
    xml = f'<annotations><image name="a.jpg" width="40" height="30">{shapes}</image>{second}</annotations>'
    first, second = read_records(write(folder / "annotations.xml", xml))
    for one, masked in zip(first["objects"], (False, False, True, True), strict=False):
        assert_dog(one, masked)
    assert first["objects"][4]["box"] == pytest.approx([12, 11, 28, 19]) and second["absent"] == ["dog"]


def brush(mask):
    """Runs of 8-bit values with 3, 4, 8 or 16 bits of length. Every other run is spelled out value by value."""
    values = np.repeat(mask.ravel() * 255, 4)
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for number, run in enumerate(np.split(values, np.flatnonzero(np.diff(values)) + 1)):
        bits += (
            f"0{2:02b}{len(run) - 1:08b}" + f"{run[0]:08b}" * len(run)
            if number % 2
            else f"1{3:02b}{len(run) - 1:016b}{run[0]:08b}"
        )
    return [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]


def test_label_studio(folder):
    def result(kind, **value):
        return {"id": kind, "type": kind, "original_width": 40, "original_height": 30, "value": value | {kind: ["dog"]}}

    results = [
        result("rectanglelabels", x=5, y=20, width=25, height=20),
        result("rectanglelabels", x=30, y=20, width=15, height=100 / 3, rotation=90),
        result("polygonlabels", points=[[5, 20], [30, 20], [30, 40], [5, 40]]),
        result("brushlabels", format="rle", rle=brush(DOG)),
    ]
    tasks = [
        {"data": {"image": "/data/local-files/?d=set/images/a.jpg"}, "annotations": [{"result": results}]},
        {"data": {"image": "/data/upload/1/b.jpg"}, "annotations": [{"result": [], "was_cancelled": True}]},
    ]
    (record,) = read_records(write(folder / "export.json", tasks))
    for one, masked in zip(record["objects"], (False, False, True, True), strict=True):
        assert_dog(one, masked)
    results[0] |= {"id": "other", "type": "cuboidlabels"}
    with pytest.raises(DeixisError, match="is a 'cuboidlabels'"):
        read_records(write(folder / "export.json", tasks))


@pytest.mark.parametrize("mode", ["P", "L"])
def test_indexed_masks(folder, mode):
    indices = 2 * DOG.astype(np.uint8)
    indices[20:, :5] = indices[20:, 30:] = 1
    indices[0] = 255
    write(folder / "classes.txt", "background\ncat\ndog")
    (folder / "masks").mkdir()
    mask = Image.fromarray(indices).convert(mode)
    if mode == "P":
        mask.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    mask.save(folder / "masks/a.png")
    (record,) = read_records(folder)
    assert [one["name"] for one in record["objects"]] == ["cat", "cat", "dog"] and record["image"].endswith(
        "images/a.jpg"
    )
    assert_dog(record["objects"][2])


def test_a_class_file_renames_and_limits_negatives(folder):
    write(folder / "l.json", coco())
    classes = write(folder / "mine.yaml", "dog: hex bolt\nhot dog: {name: washer, exhaustive: false}")
    first, second = read_records(folder / "l.json", classes=classes)
    assert_dog(first["objects"][0], name="hex bolt")
    assert (first["absent"], second["absent"], second["partial"]) == ([], ["hex bolt"], ["washer"])
    write(folder / "classes.yaml", "dog: hex bolt")
    assert [one["absent"] for one in read_records(folder)] == [[], ["hex bolt"]]


def test_a_code_matches_however_its_accents_are_stored(folder):
    content = coco()
    content["categories"][0]["name"] = "cafe\u0301\u00a0cup "
    write(folder / "classes.yaml", "caf\u00e9 cup: mug")
    assert read_records(write(folder / "l.json", content))[0]["objects"][0]["name"] == "mug"


def test_merging_keeps_links_and_counts_no_object_twice(folder):
    write(folder / "a.json", coco())
    write(folder / "b.json", coco(bbox=[2, 6, 10, 7]))
    write(folder / "c.json", [chat("?", "A cat <bbox_location0>", image="a.jpg", box_x1y1x2y2=[[], [[0, 0, 9, 9]]])])
    record = read_records(folder)[0]
    assert [one["name"] for one in record["objects"]] == ["dog", None, None]
    assert record["objects"][record["chats"][0]["turns"][0]["links"][0]["objects"][0]]["box"] == [0, 0, 9, 9]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_the_native_format_survives_a_move_and_the_datasets_library(folder, suffix):
    write(folder / "instances.json", coco())
    write(folder / "c.json", [chat("What is <obj>?", "<g_s>A dög<g_e><seg>", id=1, gd_ls=[[1]], q_gd_ls=[[1]])])
    expected = read_records(folder)
    write_native(expected, folder / f"native.{suffix}")
    moved = folder.rename(folder.with_name(f"{folder.name}-moved"))
    load, cache = (
        datasets.Dataset.from_json if suffix == "jsonl" else datasets.Dataset.from_parquet,
        str(moved / "cache"),
    )
    table = load(str(moved / f"native.{suffix}"), features=FEATURES, cache_dir=cache)
    table.to_json(moved / "again.jsonl")
    table.to_parquet(moved / "again.parquet")
    for name in (f"native.{suffix}", "again.jsonl", "again.parquet"):
        for read, record in zip(read_records(moved / name), expected, strict=True):
            assert read == record | {
                "origin": read["origin"],
                "image": record["image"].replace(str(folder), str(moved)),
            }


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"deixis": 2}, "format version 2"),
        ({"object": []}, "unknown key 'object'"),
        ({"objects": [{"name": "dog", "box": [1, 2, 3]}]}, "a box is"),
        (
            {
                "chats": [
                    {"turns": [{"question": "?", "answer": "!", "links": [{"start": 0, "end": 1, "objects": [3]}]}]}
                ]
            },
            "cites an object",
        ),
        (
            {
                "chats": [
                    {"turns": [{"question": "?", "answer": "!", "regions": [{"kind": "point", "points": [1, 1]}]}]}
                ]
            },
            "0 <region>",
        ),
    ],
)
def test_bad_native_rows_are_named(folder, row, cause):
    good = {"deixis": 1, "image": "a.jpg", "objects": [{"name": "dog", "box": BOX}]}
    with pytest.raises(DeixisError, match=f"line 2: .*{cause}"):
        read_records(write(folder / "l.jsonl", f"{json.dumps(good)}\n{json.dumps(good | row)}"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["coco/annotations/instances_val.json", "coco/benchmarks/lvis_v0.5_val.json"])
def test_real_masks_equal_pycocotools(real_data, name):
    reference, records = COCO(real_data / name), read_records(real_data / name, real_data / "coco/images")
    for record, image_id in zip(records, reference.imgs, strict=True):
        for one, note in zip(record["objects"], reference.imgToAnns[image_id], strict=True):
            assert np.array_equal(decode_mask(one["mask"], record["size"]), reference.annToMask(note))
            assert one["crowd"] == bool(note.get("iscrowd"))


def test_every_real_file_is_read_with_the_counts_that_it_plainly_has(real_data):
    files = [
        p
        for top in ("coco", "formats")
        for p in (real_data / top).rglob("*")
        if p.suffix in (".json", ".jsonl", ".txt")
    ]
    assert len(files) > 40
    for path in files:
        report, text = check_labels(path), path.read_text()
        assert not report["problems"], path
        if report["format"] in ("coco", "lvis"):
            content = json.loads(text)
            found, plain = (
                (report["images"], report["objects"] + report["captions"]),
                (len(content["images"]), len(content["annotations"])),
            )
        elif report["format"] == "refcoco":
            rows = json.loads(text)
            found, plain = (
                report["expressions"],
                len({(row["img_id"][:27], str(row["bbox"]), row["sents"]) for row in rows}),
            )
        elif report["format"] == "visual-genome":
            found, plain = report["objects"], path.with_name("region_descriptions.json").read_text().count('"phrase"')
        elif report["format"] == "ferret":
            found, plain = report["conversations"], len(json.loads(text))
        else:
            kinds = {"llava-vqa": ("conversations", "unanswered_questions"), "flickr30k-entities": ("captions",)}
            found, plain = (
                sum(report[kind] for kind in kinds.get(report["format"], ("images",))),
                len(text.strip().splitlines()),
            )
        assert found == plain, path
