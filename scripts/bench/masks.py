"""Automatic masks beside transformers' mask-generation pipeline with the same weights, and what each covers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from deixis.data import demo
from deixis.data.images import open_record_image
from deixis.data.masks import decode_mask
from deixis.data.sources import read_records
from deixis.model import hub
from deixis.model.compact_mask import CompactMask
from deixis.model.config import ModelConfig
from deixis.model.devices import choose_device, choose_dtype
from deixis.model.errors import DeixisError
from deixis.model.field.automatic_masks import automatic_masks
from deixis.model.field.settings import FieldSettings
from deixis.model.nets.frozen import freeze_linears
from deixis.model.nets.sam import Sam, to_mask
from deixis.model.tiny import resolve_source
from deixis.scripts.bench.setup import Setup, timed

_COVERED_IOU = 0.5
_Labelled = tuple[Image.Image, list[CompactMask]]


def bench_masks(setup: Setup) -> dict[str, Any]:
    """Each side has its defaults. It needs real weights, also on a GPU."""
    photographs, device, field = _read_photographs(setup), choose_device(), FieldSettings()
    name, dtype = setup.sam or ModelConfig().sam, choose_dtype(setup.precision, device)
    source = resolve_source(name, setup.folder)
    sam = Sam(source, dtype).to(device)
    freeze_linears(sam.encoder)

    def ours(image: Image.Image) -> list[np.ndarray]:
        logits = automatic_masks(sam, sam.encode(image), image.size, field.clicks_per_side, field.min_mask_quality)
        return [to_mask(one, image.size) for one in logits]

    kind = transformers.Sam2Model if sam.encoder.is_sam2 else transformers.SamModel
    processor = transformers.Sam2ImageProcessor if sam.encoder.is_sam2 else transformers.SamImageProcessor
    pipeline = transformers.MaskGenerationPipeline(
        model=hub.load_model(kind, source, dtype), image_processor=hub.load(processor, source), device=device
    )
    # Suppression of duplicates has no bf16 kernel.
    pipeline.model.register_forward_hook(_scores_in_fp32)

    def stock(image: Image.Image, clicks_per_side: int = 32) -> list[np.ndarray]:
        # Its default of 64 clicks at a time is much slower on a CPU.
        found = pipeline(image, points_per_crop=clicks_per_side, points_per_batch=64 if setup.on_gpu else 2)
        return [mask.cpu().numpy() for mask in found["masks"]]

    sam.encode(photographs[0][0])
    stock(photographs[0][0], 2)
    sides = {"deixis": _measure(ours, photographs), "baseline": _measure(stock, photographs)}
    objects = sum(len(masks) for _, masks in photographs)
    return {
        "ratio": sides["baseline"]["seconds"] / sides["deixis"]["seconds"],
        "equal_coverage": sides["deixis"]["coverage"] >= sides["baseline"]["coverage"],
        **sides,
        "workload": {"sam": name, "images": len(photographs), "objects": objects, "precision": str(dtype)[6:]},
    }


def _scores_in_fp32(_model: Any, _inputs: Any, output: Any) -> None:
    output["iou_scores"] = output["iou_scores"].to(torch.float32)


def _read_photographs(setup: Setup) -> list[_Labelled]:
    path, photographs = setup.data or demo.write_photographs(setup.folder / "demo"), []
    for record in read_records(path):
        outlines = [one["mask"] for one in record["objects"] if one["mask"] and not one["crowd"]]
        if outlines and (image := open_record_image(record)):
            photographs.append((image, [CompactMask.of(decode_mask(one, image.size)) for one in outlines]))
        if len(photographs) == (setup.images or 3):
            break
    if not photographs:
        raise DeixisError(f"{path}: no object has a mask")
    return photographs


def _measure(find: Callable[[Image.Image], list[np.ndarray]], photographs: Sequence[_Labelled]) -> dict[str, float]:
    seconds, results = timed(lambda: [find(image) for image, _ in photographs], 1)
    best = []
    for masks, (_, objects) in zip(results, photographs, strict=True):
        found = [CompactMask.of(mask) for mask in masks]
        best += [max((one.iou(mask) for mask in found), default=0.0) for one in objects]
    return {
        "seconds": seconds / len(photographs),
        "coverage": float(np.mean(np.array(best) >= _COVERED_IOU)),
        "best_iou": float(np.mean(best)),
        "masks_per_image": sum(map(len, results)) / len(photographs),
    }
