"""Real weights must be able to learn real photographs."""

import json
from collections import defaultdict

import numpy as np
import pytest
from helpers import launch
from PIL import Image, ImageDraw

from deixis.data.sources import read_records
from deixis.eval.scoring import score_record, summarise
from deixis.model import GroundedModel

RECIPE = """
data: {validation_share: 0}
ground:
  train: {projector: 1e-5, tokens: 2e-3, head: 1e-3}
  tasks: {locate: 8, absent: 2}
  samples: 4000
  batch: 16
  flip: false
refer:
  train: {sampler: 1e-3, lora: 3e-4, head: 2e-4}
  tasks: {region: 6, locate: 2, absent: 1}
  samples: 3200
  batch: 16
  flip: false
"""


@pytest.mark.slow
def test_sixteen_coco_images_are_learned(real_data, tmp_path):
    coco, by_image = json.loads((real_data / "coco/annotations/instances_train.json").read_text()), defaultdict(list)
    for note in coco["annotations"]:
        by_image[note["image_id"]].append(note)
    masked = {key for key, notes in by_image.items() if all("segmentation" in n and not n["iscrowd"] for n in notes)}
    images = [image for image in coco["images"] if image["id"] in masked][:16]
    labels, folder = tmp_path / "labels.json", real_data / "coco/images"
    labels.write_text(
        json.dumps(coco | {"images": images, "annotations": [n for i in images for n in by_image[i["id"]]]})
    )
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    launch(
        f"train/stage*.py --recipe {tmp_path}/recipe.yaml --data {labels} data.images={folder}",
        tmp_path / "run",
        timeout=3000,
    )

    model = GroundedModel.from_pretrained(tmp_path / "run/stage4_refer/model")
    records = read_records(labels, folder)
    results = [score_record(model, record) for record in records]
    scores = summarise(results)
    print(scores)
    assert scores["mask_iou"]["value"] >= 0.7 and scores["named"]["value"] >= 0.9

    # Within one image, only the phrase or the region differs between these answers.
    mixed = [
        one for one, record in zip(results, records, strict=True) if len({o["name"] for o in record["objects"]}) > 1
    ]
    swapped = summarise(mixed)
    print(len(mixed), swapped)
    assert len(mixed) >= 8 and swapped["mask_iou"]["value"] >= 0.7 and swapped["named"]["value"] >= 0.85
    assert scores["absent_rejected"]["value"] >= 0.8


@pytest.mark.slow
def test_a_folder_of_indexed_masks_is_learned_by_the_documented_command(photographs, tmp_path):
    data, rng = tmp_path / "data", np.random.default_rng(0)
    for folder in ("images", "masks"):
        (data / folder).mkdir(parents=True)
    (data / "classes.txt").write_text("token\ntile\n")
    for name in ("coffee", "chelsea", "astronaut"):
        image = Image.open(photographs / f"{name}.png").convert("RGB").resize((480, 360))
        mask, (x, y, u, v) = Image.new("P", image.size), rng.integers(10, 110, 4).tolist()
        for draw, colours in ((ImageDraw.Draw(image), ("teal", "purple")), (ImageDraw.Draw(mask), (1, 2))):
            draw.ellipse((x, y, x + 110, y + 130), colours[0])
            draw.rectangle((240 + u, 100 + v, 350 + u, 220 + v), colours[1])
        mask.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
        image.save(data / f"images/{name}.png")
        mask.save(data / f"masks/{name}.png")
    short = "data.validation_share=0 ground.samples=800 ground.batch=4 ground.masks_per_image=0 ground.flip=false"
    launch(f"train/stage2_ground.py --recipe finetune --data {data} {short}", tmp_path / "run", timeout=3000)
    model = GroundedModel.from_pretrained(tmp_path / "run/stage2_ground/model")
    scores = summarise(score_record(model, record) for record in read_records(data))
    print(scores)
    assert scores["mask_iou"]["value"] >= 0.9
