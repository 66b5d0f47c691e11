"""Real weights must be able to learn real photographs."""

import json
from collections import defaultdict

import pytest
from helpers import launch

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
