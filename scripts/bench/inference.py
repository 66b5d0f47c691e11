"""`describe`, `ground` and decoding, through the calls that users make. Each timed call reads and encodes its image."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deixis.model import GroundedModel, Grounding, Region
from deixis.model.config import ModelConfig
from deixis.model.conversation import CAPTION_PROMPTS, Turn
from deixis.model.image import load_image
from deixis.scripts.bench.setup import Result, Setup, random_text, require_agreement, timed
from deixis.scripts.bench.stock_model import StockModel

_CROPS_PER_BATCH = 32
_QUESTION = CAPTION_PROMPTS[0]
# Rounding decides between nearly equal logits or scores, so the checks allow for it.
_LOGIT_TOLERANCE, _SCORE_TOLERANCE = 0.1, 0.05


def bench_describe(setup: Setup) -> dict[str, Any]:
    config, count, tokens = setup.model("second_encoder"), setup.regions or 32, setup.tokens or 16
    model, path = _load(setup, config), setup.write_image(0)
    boxes = setup.random_boxes(count, np.random.default_rng(0))
    regions = [Region.box(*box) for box in boxes]
    ours, _ = _time_deixis(setup, model, lambda: model.describe(path, regions, tokens, min_new_tokens=tokens))
    stock = _load_stock(config, model)

    def by_crops(some: list[Any], batch: int) -> None:
        image = load_image(path)
        for start in range(0, len(some), batch):
            stock.generate([image.crop(box) for box in some[start : start + batch]], _QUESTION, tokens)

    by_crops(boxes[:1], 1)
    singly, _ = timed(lambda: by_crops(boxes, 1), 1)
    if setup.on_gpu:  # a GPU chooses its kernels anew for each shape
        by_crops(boxes, _CROPS_PER_BATCH)
    batched, _ = timed(lambda: by_crops(boxes, _CROPS_PER_BATCH), 1)
    result = _result(setup, model, ours, singly, "regions", count, tokens=tokens)
    return result | {"batched": _side(batched, "regions", count), "ratio_to_batched": batched / ours}


def bench_ground(setup: Setup) -> dict[str, Any]:
    """Each phrase gets its best instance. No stock model has a head, so the baseline is this one, sharing nothing."""
    model, path = _load(setup, setup.model("second_encoder", "sam")), setup.write_image(0)
    rng = np.random.default_rng(0)
    phrases = [random_text(3, rng) for _ in range(setup.regions or 16)]

    def afresh(some: list[str]) -> list[Grounding]:
        model.forget()
        return model.ground(path, some, threshold=0, limit=1)

    ours, together = _time_deixis(setup, model, lambda: afresh(phrases))
    afresh(phrases[:1])
    singly, apart = timed(lambda: [afresh([phrase])[0] for phrase in phrases], 1)
    first, second = (torch.tensor([one.instances[0].score for one in some]).logit() for some in (together, apart))
    agreement = require_agreement(
        "the largest difference of a score's logit", float((first - second).abs().max()), _SCORE_TOLERANCE
    )
    return _result(setup, model, ours, singly, "phrases", len(phrases)) | {"agreement": agreement}


def bench_decode(setup: Setup) -> dict[str, Any]:
    config, tokens = setup.model(), setup.tokens or 128
    model, path = _load(setup, config), setup.write_image(0)
    ours, _ = _time_deixis(
        setup, model, lambda: model.chat(path, _QUESTION, max_new_tokens=tokens, min_new_tokens=tokens)
    )
    stock = _load_stock(config, model)
    stock.generate([load_image(path)], _QUESTION, tokens if setup.on_gpu else 2)
    theirs, _ = timed(lambda: stock.generate([load_image(path)], _QUESTION, tokens), setup.steps)

    # After one near tie the two answers would part for good, so transformers is led along Deixis's.
    codec = model.network.codec
    (answer,) = model.continue_turns(model.encode(path), [[Turn([_QUESTION])]], tokens, min_new_tokens=tokens)
    logits = stock.logits_along(load_image(path), _QUESTION, answer.ids)[:, : codec.phrase_start]
    spread = logits.std(1)
    logits[:, [index for index in codec.control_ids if index < codec.phrase_start]] = -torch.inf
    behind = (logits.amax(1) - logits[range(len(logits)), answer.ids]) / spread
    what = "the most that a chosen token lies behind transformers' choice, in standard deviations of the logits"
    agreement = require_agreement(what, float(behind.max()), _LOGIT_TOLERANCE)
    agreement["same_tokens"] = float((behind == 0).float().mean())
    return _result(setup, model, ours, theirs, "tokens", len(answer.ids)) | {"agreement": agreement}


def _load(setup: Setup, config: ModelConfig) -> GroundedModel:
    torch.manual_seed(0)
    model = GroundedModel.from_base(config, precision=setup.precision)
    model.network.trained |= {"head", "sampler"}  # untrained, they cost the same
    return model


def _load_stock(config: ModelConfig, model: GroundedModel) -> StockModel:
    network = model.network
    stock = StockModel(config, network.dtype, next(network.tower.parameters()).dtype)
    stock.model.to(network.device)
    return stock


def _time_deixis(setup: Setup, model: GroundedModel, call: Callable[[], Result]) -> tuple[float, Result]:
    def afresh() -> Result:
        model.forget()
        return call()

    afresh()
    return timed(afresh, setup.steps)


def _side(seconds: float, unit: str, count: int) -> dict[str, float]:
    return {"seconds": seconds, f"{unit}_per_second": count / seconds}


def _result(
    setup: Setup, model: GroundedModel, ours: float, theirs: float, unit: str, count: int, **more: int
) -> dict[str, Any]:
    dtypes = {"language": model.network.dtype, "encoders": next(model.network.tower.parameters()).dtype}
    workload = {"backbone": setup.unresolved().backbone, unit: count, **more, "side": setup.side}
    return {
        "ratio": theirs / ours,
        "deixis": _side(ours, unit, count),
        "baseline": _side(theirs, unit, count),
        "workload": workload | {"precision": {name: str(dtype)[6:] for name, dtype in dtypes.items()}},
    }
