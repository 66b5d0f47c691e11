import json

import numpy as np
import pytest
from helpers import as_if_trained, launch, mask_iou, record_with
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw
from scipy import ndimage

from deixis.data.masks import encode_mask
from deixis.data.sources import read_records
from deixis.data.tasks import SampleMaker, Sampling
from deixis.eval.overlap import box_ious
from deixis.eval.scoring import score_record, summarise
from deixis.model import GroundedModel
from deixis.model.compact_mask import CompactMask
from deixis.model.encoded_image import EncodedImage
from deixis.model.results import Detection, Instance
from deixis.model.tiling import tile_windows


@given(arrays(bool, (2, 9, 13)))
def test_compact_masks_equal_plain_ones(masks):
    first, second = map(CompactMask.of, masks)
    assert np.array_equal(first.expand(), masks[0])
    assert first.iou(second) == (mask_iou(*masks) if masks.any() else 1)


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(0, 1), st.floats(0, 1))
def test_an_object_of_a_quarter_tile_is_whole_in_some_tile(width, height, across, down):
    w, h = min(width, 127), min(height, 127)
    x, y = across * (width - w), down * (height - h)
    assert any(
        x1 <= x and y1 <= y and x + w <= x2 and y + h <= y2 for x1, y1, x2, y2 in tile_windows((width, height), 512)
    )


def test_training_tiles_show_native_pixels_with_the_right_targets():
    mask = np.zeros((2160, 3840), bool)
    mask[1000:1030, 3000:3030] = True
    record = record_with(("bolt", 3000, 1000, 3030, 1030), size=(3840, 2160), absent=["nut"])
    record["objects"][0]["mask"], found = encode_mask(mask), 0
    for visit in range(16):
        bolt, nut = SampleMaker(record, Sampling({"tile": 2}, masks=4, flips=True), (0, 0), visit).make()
        tile, targets = np.array(bolt.view.apply(Image.fromarray(mask))), bolt.conversation[0].answer[0].targets
        assert (
            tile.shape == (512, 512)
            and not nut.conversation[0].answer[0].targets
            and len(targets) == (tile.sum() >= 225)
        )
        for target in targets:
            assert np.array_equal(target.mask, tile) and CompactMask.of(tile).window == target.box
        found += len(targets)
    assert 8 < found < 16


def test_each_object_is_found_once_across_tiles_and_levels(network, monkeypatch):
    def locate(_model, seen, phrases, _threshold):
        """A perfect detector of white things, but for those of under four pixels as the tower sees them."""
        pieces, count = ndimage.label(np.array(seen.image)[..., 0] > 0)
        masks = [CompactMask.of(pieces == piece) for piece in range(1, count + 1)]
        return [[Detection(one.window, 0.9) for one in masks if one.area**0.5 * 64 / max(seen.size) >= 4]]

    def outline(seen, detections):
        white = np.array(seen.image)[..., 0] > 0
        crops = [
            CompactMask.of(white[y1:y2, x1:x2]).moved(x1, y1, seen.size)
            for x1, y1, x2, y2 in (one.box for one in detections)
        ]
        return [Instance(one.box, mask, one.score) for one, mask in zip(detections, crops, strict=True)]

    monkeypatch.setattr(GroundedModel, "detect", locate)
    monkeypatch.setattr(EncodedImage, "outline", outline)
    boxes = [
        (0, 0, 6, 6),
        (60, 60, 68, 68),
        (100, 20, 140, 60),
        (200, 100, 380, 280),
        (393, 290, 400, 300),
        (43, 200, 53, 210),
    ]
    image = Image.new("RGB", (400, 300))
    for box in boxes:
        image.paste("white", box)
    model = GroundedModel(as_if_trained(network))
    assert len(model.ground(image, "it")[0].instances) == 2
    assert len(model.ground(image, "it", tiles=True, limit=3)[0].instances) == 3
    found = model.ground(image, "it", tiles=True)[0].instances
    assert sorted(one.box for one in found) == sorted(boxes)
    assert np.array_equal(np.any([one.mask for one in found], 0), np.array(image)[..., 0] > 0)
    assert sum(one.compact_mask.bits.nbytes for one in found) < 5000


def photograph_of_parts(path, background, rng):
    """A 4K picture with 30-pixel hexagonal nuts and round washers of the same greys; gives its native record."""
    image, objects = Image.open(background).convert("RGB").resize((3840, 2160), Image.Resampling.BICUBIC), []
    for cell in rng.permutation(24 * 13)[:12]:
        x, y = np.array(divmod(cell, 13)) * 160 + rng.uniform(25, 135, 2)
        name, corners = [("hex nut", 6), ("washer", 32)][len(objects) % 2]
        angles = rng.uniform(0, 1) + np.arange(corners) * 2 * np.pi / corners
        outline = np.c_[x + 15 * np.cos(angles), y + 15 * np.sin(angles)]
        ImageDraw.Draw(image).polygon(outline.ravel().tolist(), (int(rng.uniform(140, 200)),) * 3, "black")
        ImageDraw.Draw(image).circle((x, y), 5 if corners == 6 else 8, (40, 40, 40))
        objects.append(
            {"name": name, "box": [*outline.min(0), *outline.max(0)], "mask": json.dumps([outline.ravel().tolist()])}
        )
    image.save(path, quality=92)
    return {"deixis": 1, "image": path.name, "objects": objects}


@pytest.mark.slow
def test_a_30_pixel_part_in_a_4k_photograph_is_learned_and_found(photographs, tmp_path):
    rng = np.random.default_rng(0)
    backgrounds = {
        "train": ["astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg"],
        "test": ["motorcycle_left.png"],
    }
    for split, names in backgrounds.items():
        rows = [photograph_of_parts(tmp_path / f"{name}.jpg", photographs / name, rng) for name in names]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    stage = "{train: {tokens: 2e-3, head: 1e-3}, tasks: {tile: 2}, samples: 500, batch: 2}"
    (tmp_path / "recipe.yaml").write_text(f"data: {{validation_share: 0}}\nground: {stage}")
    launch(
        f"train/stage2_ground.py --recipe {tmp_path}/recipe.yaml --data {tmp_path}/train.jsonl",
        tmp_path / "run",
        timeout=3000,
    )

    model, (record,) = (
        GroundedModel.from_pretrained(tmp_path / "run/stage2_ground/model"),
        read_records(tmp_path / "test.jsonl"),
    )
    scores = summarise([score_record(model, record)])
    print(scores)
    assert scores["mask_iou"]["value"] > 0.6 and scores["box_precision"]["value"] > 0.5
    untiled = [
        one.box
        for found in model.ground(record["image"], ["hex nut", "washer"], tiles=False)
        for one in found.instances
    ]
    assert not (box_ious(untiled, [one["box"] for one in record["objects"]]) >= 0.5).any()
