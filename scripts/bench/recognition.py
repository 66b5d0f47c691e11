"""Decoding labels: the recognizer's one-shot sampling, beside the whole language model listing them in turn."""

from typing import Any

import skimage.data
import torch

from deixis.model import GroundedModel
from deixis.model.companions import RecognizerConfig
from deixis.model.conversation import Turn
from deixis.model.nets.recognizer import RecognizerNetwork
from deixis.model.recognizer import Recognizer
from deixis.scripts.bench.setup import Setup, timed

_LABELS = 10
_QUESTION = "Objects?"  # as short as the recognizer's own


def bench_recognize(setup: Setup) -> dict[str, Any]:
    """Both sides begin with the tower's features, which they share. The baseline is Deixis's own fast decoder, held to
    as many tokens as the recognizer's labels have with commas between them."""
    config, count = setup.model(), setup.regions or _LABELS
    model = GroundedModel.from_base(config, precision=setup.precision)
    if not (is_trained := model.can_recognize and not setup.blocks):
        torch.manual_seed(0)
        shape: dict[str, Any] = {"blocks": setup.blocks} if setup.blocks else {}
        network = RecognizerNetwork(RecognizerConfig(backbone=config.backbone, **shape), model.network.dtype)
        _make_decisive(network)
        model.recognizer = Recognizer.beside(model.network, network)
    recognizer, seen = model.recognizer, model.encode(skimage.data.coffee())

    def encode() -> None:
        vars(seen).pop("tower", None)
        assert seen.tower is not None

    encode()
    tower, _ = timed(encode, 1)
    labels = recognizer.name(seen.tower, seen.size, count)
    tokens = len(model.network.codec.encode_text(" " + ", ".join(label.text for label in labels)))
    sides = {
        "deixis": lambda: recognizer.name(seen.tower, seen.size, count),
        "baseline": lambda: model.continue_turns(seen, [[Turn([_QUESTION])]], tokens, min_new_tokens=tokens),
    }
    sides["baseline"]()
    seconds = {name: timed(work, setup.steps)[0] for name, work in sides.items()}
    workload = {"backbone": setup.unresolved().backbone, "labels": [label.text for label in labels], "tokens": tokens}
    return {
        "ratio": seconds["baseline"] / seconds["deixis"],
        "ratio_with_tower": (seconds["baseline"] + tower) / (seconds["deixis"] + tower),
        **{name: {"seconds": one, "labels_per_second": len(labels) / one} for name, one in seconds.items()},
        "workload": workload
        | {"blocks": recognizer.network.decoder.depth, "trained": is_trained, "tower_seconds": tower},
    }


def _make_decisive(network: RecognizerNetwork) -> None:
    """Untrained, it would find all tokens equally likely. Real words follow a power law."""
    ranks = torch.randperm(network.vocabulary) + 1.0
    network.adapter.prior.weight.data[:] = -2 * ranks.log()
