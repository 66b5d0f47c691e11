"""What answers a benchmark: a checkpoint, its base model, or a frozen SAM that is given the true boxes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image

from deixis.data.identity import ImageSet
from deixis.data.masks import encode_mask
from deixis.eval.answers import Row
from deixis.eval.benchmark import Benchmark
from deixis.eval.benchmarks.referring import Segmentation
from deixis.eval.cases import Case, hash_json
from deixis.eval.fingerprint import hash_checkpoint, hash_source
from deixis.eval.options import Contestant
from deixis.model import hub
from deixis.model.checkpoint import SHIPPED, TRAINED_IMAGES, find_model, read_manifest
from deixis.model.devices import cast_weights, choose_device, choose_dtype
from deixis.model.errors import DeixisError
from deixis.model.grounded import GroundedModel
from deixis.model.nets.sam import Sam, to_mask
from deixis.model.region import Region

Ask = Callable[[Image.Image, Sequence[Case]], list[Row]]


@dataclass(frozen=True)
class Subject:
    name: str
    hash: str
    load: Callable[[], Ask]
    trained_on: ImageSet = field(default_factory=ImageSet)


def choose(contestant: Contestant, benchmark: Benchmark) -> Subject:
    if contestant.true_boxes:
        if not isinstance(benchmark, Segmentation) or contestant.base or contestant.one_at_a_time:
            raise DeixisError("--true-boxes is for res, with no other choice of model")
        return _true_boxes(contestant.true_boxes)
    source = contestant.model or SHIPPED.name
    return (_base_model if contestant.base else _checkpoint)(source, benchmark, contestant.one_at_a_time)


def _checkpoint(source: str, benchmark: Benchmark, one_at_a_time: bool) -> Subject:
    folder = find_model(source)
    return Subject(
        source,
        hash_checkpoint(folder),
        lambda: _asker(GroundedModel.from_pretrained(folder), benchmark, one_at_a_time),
        ImageSet.read(folder / TRAINED_IMAGES),
    )


def _base_model(source: str, benchmark: Benchmark, one_at_a_time: bool) -> Subject:
    """What the checkpoint `source` was before any training, behind the same preprocessing and decoding."""
    folder = find_model(source)
    manifest = read_manifest(folder)
    if manifest.model.tower:
        raise DeixisError(f"{source} has no base model that sees: its tower and language model were joined in training")
    if set(manifest.trained) - set(manifest.stored):
        raise DeixisError(f"{source} is merged, so it no longer holds its base model; give a release without --merge")
    return Subject(
        f"the base model of {source}",
        hash_json(["base", hash_source(manifest.model.backbone), manifest.model.max_tokens]),
        lambda: _asker(GroundedModel.from_base(manifest.model), benchmark, one_at_a_time),
        ImageSet.read(folder / TRAINED_IMAGES),  # so that both are scored on the same images
    )


def _true_boxes(source: str) -> Subject:
    pinned = hub.pin(source)

    def load() -> Ask:
        device = choose_device()
        dtype = choose_dtype("auto", device)
        sam = Sam(pinned, dtype).eval().to(device)
        for part in (sam.encoder, sam.decoder):  # as a model runs them
            cast_weights(part, dtype)

        @torch.no_grad()
        def ask(image: Image.Image, cases: Sequence[Case]) -> list[Row]:
            features, rows = sam.encode(image), {}
            for box in {tuple(case.objects[0]["box"]) for case in cases}:
                mask = to_mask(sam.outline(features, image.size, Region.box(*box)), image.size)
                rows[box] = {"instances": [{"box": box, "mask": json.loads(encode_mask(mask))}]}
            return [rows[tuple(case.objects[0]["box"])] for case in cases]

        return ask

    name = Path(pinned).name if hub.is_local(pinned) else pinned
    return Subject(f"true boxes through {name}", hash_json(["true boxes", hash_source(pinned)]), load)


def _asker(model: GroundedModel, benchmark: Benchmark, one_at_a_time: bool) -> Ask:
    def ask(image: Image.Image, cases: Sequence[Case]) -> list[Row]:
        rows = []
        for some in [[case] for case in cases] if one_at_a_time else [list(cases)]:
            rows += benchmark.ask(model, image, some)
            model.forget()
        return rows

    return ask
