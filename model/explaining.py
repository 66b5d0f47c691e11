"""Where in the image a language model looked for each word of its answer."""

import math
import re
import string
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.model.attention import attention_bias, plan_attention
from deixis.model.branches import Layout
from deixis.model.codec import Codec
from deixis.model.frames import cut_to_image
from deixis.model.network import GroundedNetwork
from deixis.model.results import WordAttention
from deixis.model.row import Row


def explain_answer(
    network: GroundedNetwork, row: Row, embeddings: Tensor, generated: list[int], text: str
) -> list[WordAttention]:
    """One map for each word of `text`, which is the answer that `generated` finished in `row`'s one conversation.

    Decoding keeps no attention weights, so the whole conversation is read once more.
    """
    first, answering = len(row.ids), set(row.label_slots.tolist())
    while first - 2 in answering:  # the answer's start was given
        first -= 1
    ids = row.ids[first:].tolist() + generated
    if not ids:
        return []
    added = network.embed_ids(torch.tensor(generated, dtype=torch.long))
    embeddings = torch.cat([embeddings, F.pad(added, (0, embeddings.shape[1] - added.shape[1]))])
    side, prepare = math.isqrt(len(row.image_slots)), network.tower.prepare
    # A word's own tokens find its object more often than those that predict it, which do not yet know the word.
    looks = image_attention(network, embeddings, torch.arange(len(ids)) + first, row.image_slots[-side * side :])
    maps = cut_to_image(looks.view(1, -1, side, side), row.sizes, prepare.side, prepare.fit)[0].cpu()
    by_word = ((word, maps[tokens].sum(0)) for word, tokens in _tokens_of_words(network.codec, ids, text))
    return [WordAttention(word, (one / one.sum().clamp_min(1e-30)).numpy()) for word, one in by_word]


def image_attention(network: GroundedNetwork, embeddings: Tensor, readers: Tensor, patches: Tensor) -> Tensor:
    """[readers, patches], both being slots of one causal sequence: attention, summed over all blocks and heads."""
    layout, device = Layout.of([(len(embeddings), [])], pictured={0}), network.device
    attend = plan_attention(layout, "sdpa", network.dtype, device)
    bias = attention_bias(layout[readers].mask(layout), torch.float32).to(device)
    total = torch.zeros(len(readers), len(patches), device=device)

    def recording(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        grouped = query[0, :, readers].float().unflatten(0, (key.shape[1], -1))
        weights = (scale * grouped @ key[0, :, None].float().mT + bias).softmax(-1)
        total.add_(weights[..., patches].sum((0, 1)))
        return attend(layer, query, key, value, scale)

    network.states(embeddings, layout, recording, readers)
    return total


def _tokens_of_words(codec: Codec, ids: list[int], text: str) -> Iterator[tuple[str, list[int]]]:
    """`text` is what `ids` spell, less any boxes that were written out."""
    spelled, at = codec.decode(ids), 0
    spans = list(pairwise(len(codec.decode(ids[:count])) for count in range(len(ids) + 1)))
    for word in text.split():
        found = re.compile(re.escape(word.strip(string.punctuation) or word)).search(spelled, at)
        start, at = found.span() if found else (at, at)
        tokens = [index for index, (begin, end) in enumerate(spans) if begin < max(at, start + 1) and end > start]
        yield word, tokens or [len(ids) - 1]
