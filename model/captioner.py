"""The attention captioner as users call it."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from deixis.model.companions import load_companion_weights, read_companion, require_companion
from deixis.model.config import Precision
from deixis.model.devices import choose_device, choose_dtype
from deixis.model.errors import DeixisError
from deixis.model.image import ImageLike, load_image
from deixis.model.nets.captioner import EDGE, FIRST_WORD, UNKNOWN, CaptionDecoder, CaptionerNetwork
from deixis.model.results import Reply, WordAttention

BEAMS, MAX_WORDS = 3, 30
_BEAM_LIMIT, _WORD_LIMIT, _IMAGES_PER_PASS = 64, 256, 16


class Captioner:
    def __init__(self, network: CaptionerNetwork) -> None:
        self.network = network

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str] | None = None, *, device: str | None = None, precision: Precision = "auto"
    ) -> "Captioner":
        """The shipped one; or that of a release, by folder or hub id; or that of a run."""
        folder, place = require_companion("captioner", source), choose_device(device)
        network = CaptionerNetwork(read_companion("captioner", folder), choose_dtype(precision, place))
        load_companion_weights(network, folder)
        network.place(place, torch.float32)
        return cls(network)

    def caption(self, image: ImageLike, beams: int = BEAMS, max_words: int = MAX_WORDS) -> Reply:
        """The reply has `text`, and `attention` for each word."""
        return self.caption_many([image], beams, max_words)[0]

    @torch.no_grad()
    def caption_many(self, images: Sequence[ImageLike], beams: int = BEAMS, max_words: int = MAX_WORDS) -> list[Reply]:
        if not 1 <= beams <= _BEAM_LIMIT or not 1 <= max_words <= _WORD_LIMIT:
            raise DeixisError(f"beams is from 1 to {_BEAM_LIMIT}, and max_words from 1 to {_WORD_LIMIT}")
        if not isinstance(images, list | tuple):
            raise DeixisError("images are a list")
        encoder, replies = self.network.encoder, []
        for start in range(0, len(images), _IMAGES_PER_PASS):
            pixels = torch.stack([encoder.prepare(load_image(one)) for one in images[start : start + _IMAGES_PER_PASS]])
            replies += self.from_features(encoder(pixels.to(self.network.device)), beams, max_words)
        return replies

    @torch.no_grad()
    def from_features(self, features: Tensor, beams: int = BEAMS, max_words: int = MAX_WORDS) -> list[Reply]:
        replies, grid = [], self.network.encoder.grid
        for ids, maps in beam_search(self.network.decoder, features, beams, max_words):
            words = [self.network.config.words[index - FIRST_WORD] for index in ids]
            looks = map(WordAttention, words, maps.view(-1, grid, grid).cpu().numpy())
            replies.append(Reply(" ".join(words), [], list(looks)))
        return replies


def beam_search(
    decoder: CaptionDecoder, features: Tensor, beams: int, max_words: int
) -> list[tuple[list[int], Tensor]]:
    """For each image, at least one word, and the attention [words, cells] before each.

    It is the likeliest caption that ended or, if none did, the likeliest that was cut off. Hard attention reads
    its strongest cell.
    """
    memory, images = decoder.remember(features), torch.arange(len(features), device=features.device)
    hidden, cell = decoder.begin(memory, 1)
    ids, scores = images.new_full((len(images), 1, 1), EDGE), torch.zeros(len(images), 1, device=images.device)
    maps = scores.new_zeros(len(images), 1, 0, features.shape[1])
    ended: dict[int, tuple[list[int], Tensor]] = {}
    bars = scores.new_full((len(images),), -torch.inf)  # the score of each one's best ended caption
    for length in range(max_words + 1):
        word = decoder.embed(ids[..., -1])
        log_weights = decoder.attend(memory, word, hidden)
        places = log_weights.argmax(-1) if decoder.attention == "hard" else None
        glance = decoder.advance(memory, word, hidden, cell, log_weights, places)
        longer = scores[..., None] + decoder.predict(word, glance.hidden, glance.context)
        longer[..., [UNKNOWN] if length else [EDGE, UNKNOWN]] = -torch.inf
        # An ending counts only if it would have had a place in the beam.
        floor = longer.flatten(1).topk(min(beams, longer[0].numel())).values[:, -1]
        ending, beam = longer[..., EDGE].max(1)
        for image in ((ending >= floor) & (ending > bars)).nonzero()[:, 0].tolist():
            ended[image], bars[image] = (ids[image, beam[image], 1:].tolist(), maps[image, beam[image]]), ending[image]
        longer[..., EDGE] = -torch.inf
        best = longer.flatten(1).topk(min(beams, longer[0].numel()))
        if length == max_words or (best.values[:, 0] <= bars).all():
            break
        parents, scores = (images[:, None], best.indices // longer.shape[-1]), best.values
        ids = torch.cat([ids[parents], best.indices[..., None] % longer.shape[-1]], -1)
        maps = torch.cat([maps, log_weights.exp()[:, :, None]], 2)[parents]
        hidden, cell = glance.hidden[parents], glance.cell[parents]
    return [ended.get(image) or (ids[image, 0, 1:].tolist(), maps[image, 0]) for image in images.tolist()]
