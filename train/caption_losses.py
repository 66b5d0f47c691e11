"""The captioner's losses, summed over captions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from deixis.model.nets.captioner import EDGE, CaptionDecoder, Memory

PADDING = -1
Choose = Callable[[int, Tensor], Tensor]  # from a step's number and its log weights [images, captions, cells], to cells


def _draw(_step: int, log_weights: Tensor) -> Tensor:
    return torch.distributions.Categorical(logits=log_weights, validate_args=False).sample()


def caption_losses(
    decoder: CaptionDecoder, features: Tensor, words: Tensor, dropout: float, entropy: float, choose: Choose = _draw
) -> dict[str, Tensor]:
    """`words` [images, captions, steps] end in EDGE and then PADDING.

    Hard attention adds a second pass that reads one drawn cell a word. Its cost is `hard` - `entropy` * `spread`;
    with `reinforce`, whose value is 0, the gradient of that is an unbiased estimate of the expected cost's.
    """
    live, memory = words != PADDING, decoder.remember(features, dropout)
    targets = words.clamp_min(0)
    before = F.dropout(decoder.embed(F.pad(targets, (1, -1), value=EDGE)), dropout / 2)
    kept = F.dropout(torch.ones_like(before[live]), dropout)  # the same in both passes, or it would be the reward

    def read(choose: Choose | None) -> tuple[Tensor, Tensor, Tensor]:
        """Each word's surprise, the log weights before it, and the log weight of the cell that it read."""
        hidden, context, log_weights, chosen = _teacher_forced(decoder, memory, before, choose)
        surprises = F.nll_loss(
            decoder.predict(before[live], hidden[live], context[live], kept), targets[live], reduction="none"
        )
        return surprises.new_zeros(live.shape).masked_scatter(live, surprises), log_weights, chosen

    soft, log_weights, _ = read(None)
    losses = {"language": soft.sum()}
    if decoder.attention != "none":
        uncovered = 1 - (log_weights.exp() * live[..., None]).sum(2)
        losses["coverage"] = uncovered[live[..., 0]].square().sum()
    if decoder.attention == "hard":
        hard, log_weights, chosen = read(choose)
        spread = -(log_weights.exp() * log_weights).sum(-1) * live
        # A draw answers for its own word and those after it. The soft pass is the baseline: it depends on no draw.
        regret = (hard - soft - entropy * spread).detach().flip(-1).cumsum(-1).flip(-1)
        reinforce = (regret * (chosen - chosen.detach())).sum()
        losses |= {"hard": hard.sum(), "spread": spread.sum(), "reinforce": reinforce}
    return losses


def _teacher_forced(decoder: CaptionDecoder, memory: Memory, before: Tensor, choose: Choose | None) -> list[Tensor]:
    (hidden, cell), steps = decoder.begin(memory, before.shape[1]), []
    for step, word in enumerate(before.unbind(2)):
        log_weights = decoder.attend(memory, word, hidden)
        places = choose(step, log_weights.detach()) if choose else None
        hidden, cell, context, _ = decoder.advance(memory, word, hidden, cell, log_weights, places)
        chosen = log_weights[..., 0] if places is None else log_weights.gather(-1, places[..., None])[..., 0]
        steps.append((hidden, context, log_weights, chosen))
    return [torch.stack(some, 2) for some in zip(*steps, strict=True)]
