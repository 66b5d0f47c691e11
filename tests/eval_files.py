"""Small benchmarks in their published layouts. Every image is 100 x 60, and every object a rectangle."""

import json
import pickle

import numpy as np
from helpers import picture

from deixis.data.masks import encode_mask

CLASSES = {"person": 1, "dog": 18, "hot dog": 58, "couch": 63}
# Annotation id: image id, class, corners.
OBJECTS = {
    11: (1, "person", (0, 0, 20, 40)),
    12: (1, "person", (50, 0, 90, 50)),
    13: (1, "dog", (20, 40, 40, 60)),
    21: (2, "dog", (10, 10, 50, 50)),
    22: (2, "hot dog", (60, 10, 65, 15)),
    31: (3, "couch", (0, 30, 100, 60)),
}
BOX = {number: box for number, (_, _, box) in OBJECTS.items()}


def name_of(image):
    return f"{image:012d}.jpg"


def mask(*boxes):
    pixels = np.zeros((60, 100), bool)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = True
    return json.loads(encode_mask(pixels))


def found(box, **more):
    return {"box": box, "mask": mask(box), **more}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = path.suffix == ".jsonl" or "pope" in path.name
    path.write_text("".join(json.dumps(row) + "\n" for row in content) if lines else json.dumps(content))
    return path


def write_images(folder, names=None):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(names or map(name_of, (1, 2, 3))):
        picture(100, 60, seed).save(folder / name)


def instances():
    return {
        "images": [{"id": n, "file_name": name_of(n), "width": 100, "height": 60} for n in (1, 2, 3)],
        "categories": [{"id": number, "name": name} for name, number in CLASSES.items()],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": CLASSES[name],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
                "segmentation": mask((x1, y1, x2, y2)),
            }
            for number, (image, name, (x1, y1, x2, y2)) in OBJECTS.items()
        ],
    }


def reference(annotation, image, split, sentences):
    listed = [{"sent_id": number, "sent": text} for number, text in sentences.items()]
    return {"ref_id": min(sentences), "ann_id": annotation, "image_id": image, "split": split, "sentences": listed}


def write_refcoco(folder):
    references = [
        reference(11, 1, "val", {1: "left man", 2: "left man"}),
        reference(21, 2, "val", {3: "the dog"}),
        reference(31, 3, "testB", {4: "sofa"}),
        reference(12, 1, "train", {5: "right man"}),
    ]
    write(folder / "instances.json", instances())
    (folder / "refs(unc).p").write_bytes(pickle.dumps(references))
    return folder


def write_grefcoco(folder):
    references = [
        reference([11, 12], 1, "val", {1: "both people"}),
        reference([21], 2, "val", {2: "the dog"}),
        reference([-1], 2, "val", {3: "the cat", 4: "a bus", 5: "the moon"}),
    ]
    write(folder / "instances.json", instances())
    write(folder / "grefs(unc).json", references)
    return folder


def write_reasonseg(folder):
    def shape(label, x1, y1, x2, y2):
        return {"label": label, "points": [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]}

    write_images(folder / "val", ["a.jpg", "b.jpg", "c.jpg"])
    shapes = [shape("ignore", 10.9, 10, 19.9, 19), shape("target", 10, 10, 29, 29), shape("flag", 50, 0, 99, 59)]
    write(folder / "val/a.json", {"text": ["what barks?", "unused"], "is_sentence": True, "shapes": shapes})
    write(folder / "val/b.json", {"text": ["nothing"], "is_sentence": False, "shapes": []})
    content = {"text": ["the dog\u2019s bed"], "is_sentence": False, "shapes": [shape("target", 0, 0, 9, 9)]}
    (folder / "val/c.json").write_bytes(json.dumps(content, ensure_ascii=False).encode("cp1252"))
    write(folder / "train/d.json", {})
    return folder


def write_flickr(folder):
    def entity(name, x1, y1, x2, y2):
        corners = f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        return f"<object><name>{name}</name><bndbox>{corners}</bndbox></object>"

    write_images(folder / "flickr30k-images", ["7.jpg"])
    for inner in ("Sentences", "Annotations"):
        (folder / inner).mkdir()
    (folder / "Sentences/7.txt").write_text(
        "[/EN#1/people Two men] walk [/EN#2/animals a dog] in [/EN#3/scene a park] .\n[/EN#2/animals A dog] sits .\n"
    )
    (folder / "Sentences/8.txt").write_text("[/EN#4/people A child] of the training split .\n")
    objects = entity(1, *BOX[11]) + entity(1, *BOX[12]) + entity(2, *BOX[13])
    scene = "<object><name>3</name><nobndbox>0</nobndbox><scene>1</scene></object>"
    size = "<size><width>100</width><height>60</height></size>"
    (folder / "Annotations/7.xml").write_text(f"<annotation>{size}{objects}{scene}</annotation>")
    (folder / "test.txt").write_text("7\n")
    return folder


def write_pope(folder):
    for split, absent in (("random", "bus"), ("popular", "car")):
        asked = [(1, "person", "yes"), (1, absent, "no"), (2, "dog", "yes"), (2, absent, "no")]
        rows = [
            {"question_id": n, "image": f"COCO_val2014_{name_of(i)}", "text": f"Is there a {name} in the image?"}
            | {"label": label}
            for n, (i, name, label) in enumerate(asked, start=1)
        ]
        write(folder / f"coco_pope_{split}.json", rows)
    return folder


def write_ferret(folder):
    for category, question, answer in (
        ("refer_desc", "What is the object [0.000, 0.000, 0.200, 0.667] doing?", "A man is standing."),
        ("ground_conv", "Where is the dog?", "The dog [0.200, 0.667, 0.400, 1.000] lies on the floor."),
    ):
        for name, text in (("question", question), ("answer", answer), ("context", "Objects: man, dog")):
            row = {"question_id": 0, "image": name_of(1), "category": category, "text": text}
            write(folder / category / f"{name}.jsonl", [row])
    return folder


def write_llava(folder):
    asked = [("conv", "What animal is this?"), ("detail", "Describe it. (with grounding)"), ("conv", "Is it big?")]
    rows = [{"question_id": n, "image": name_of(2), "category": c, "text": text} for n, (c, text) in enumerate(asked)]
    write(folder / "qa90_questions.jsonl", rows)
    texts = ["It is a dog.", "A dog lies beside a hot dog.", "Yes, it is large."]
    write(folder / "qa90_gpt4_answer.jsonl", [{"question_id": n, "text": text} for n, text in enumerate(texts)])
    context = {"image": name_of(2), "captions": ["A dog."], "instances": [{"category": "dog", "bbox": [0, 0, 0.5, 1]}]}
    write(folder / "caps_boxes_coco2014_val_80.jsonl", [context])
    return folder


CAPTIONS = {
    1: ["Two men walk a small dog.", "A dog follows two people down the street."],
    2: ["A dog looks at a hot dog.", "The hungry dog's lunch lies on the floor."],
    3: ["A long red couch stands in a room.", "An empty sofa, with no cushions."],
}


def write_all(root):
    """Each benchmark's data, by its name."""
    write_images(root / "images")
    objects = write(root / "annotations/instances_val.json", instances())
    listed = [{"image_id": image, "caption": text} for image, texts in CAPTIONS.items() for text in texts]
    captions = write(root / "annotations/captions_val.json", {"images": instances()["images"], "annotations": listed})
    refcoco, pope = write_refcoco(root / "refer/refcoco"), write_pope(root / "pope")
    return {
        "rec": refcoco,
        "res": refcoco,
        "gres": write_grefcoco(root / "grefcoco"),
        "reasonseg": write_reasonseg(root / "ReasonSeg"),
        "phrases": write_flickr(root / "flickr"),
        "categories": objects,
        "regions": objects,
        "grounding-bench": objects,
        "ferret-bench": write_ferret(root / "ferret"),
        "llava-bench": write_llava(root / "llava"),
        "pope": pope,
        "captions": captions,
        "attention": objects,
        "recognition": objects.parent,
        "retention": pope,
    }
