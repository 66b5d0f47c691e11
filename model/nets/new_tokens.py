"""Embedding and output rows for the grounding tokens, kept apart so that they train and save without the rest."""

import torch
from torch import Tensor, nn

from deixis.model.markup import LEARNED_TOKENS


class NewTokens(nn.Module):
    """Their ids are `first`, `first + 1` and so on, after all ids of the base vocabulary."""

    def __init__(self, first: int, base_input: Tensor, base_output: Tensor) -> None:
        super().__init__()
        self.first = first
        self.input = nn.Embedding(len(LEARNED_TOKENS), base_input.shape[1])
        self.output = nn.Linear(base_output.shape[1], len(LEARNED_TOKENS), bias=False)
        with torch.no_grad():
            self.input.weight.copy_(base_input[:first].mean(0, dtype=torch.float32))
            # The mean row never has the highest logit, so an untrained model answers as its base does.
            self.output.weight.copy_(base_output[:first].mean(0, dtype=torch.float32))

    def embed(self, ids: Tensor, base: nn.Module) -> Tensor:
        """[..., width]. Ids past the learned ones are slots, which the caller fills."""
        is_new = ids >= self.first
        new = self.input((ids - self.first).clamp(0, len(LEARNED_TOKENS) - 1))
        return torch.where(is_new[..., None], new, base(ids.masked_fill(is_new, 0)))

    def logits(self, states: Tensor, base: nn.Module) -> Tensor:
        return torch.cat([base(states)[..., : self.first], self.output(states)], -1)
