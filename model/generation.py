"""Decoding all branches of a row together, one token each a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from deixis.model.codec import Codec
from deixis.model.network import GroundedNetwork
from deixis.model.row import Row
from deixis.model.stepper import Stepper

# Where an answer stands in `<g_s> phrase <g_e> <seg>`.
_OUTSIDE, _OPENED, _INSIDE, _CLOSED = range(4)


@dataclass
class Answer:
    ids: list[int] = field(default_factory=list)  # without the stop token
    seg_states: list[Tensor] = field(default_factory=list)  # the state at each <seg>, as training reads it
    log_probability: float = 0.0

    @property
    def confidence(self) -> float:
        """The geometric mean of the tokens' probabilities."""
        return math.exp(self.log_probability / (len(self.ids) + 1))


def generate(
    stepper: Stepper,
    row: Row,
    embeddings: Tensor,
    *,
    max_new_tokens: int,
    min_new_tokens: int = 0,
    grounded: bool = False,
    temperature: float = 0.0,
    on_token: Callable[[Answer], None] | None = None,
) -> list[Answer]:
    """One answer for each conversation of `row`. Markup is well formed, and appears only if `grounded`.

    `on_token` is called with an answer each time that it has grown.
    """
    network, codec = stepper.network, stepper.network.codec
    assert isinstance(network, GroundedNetwork)
    states = stepper.start(embeddings, row.layout, row.last_slots)
    layout, stops = row.layout[row.last_slots], [codec.stop, codec.tokenizer.eos_token_id]
    banned = _banned_tokens(codec, grounded).to(network.device)
    budgets = [min(max_new_tokens, codec.max_tokens - 1 - position) for position in layout.position.tolist()]
    answers = [Answer() for _ in budgets]
    phases = [_OUTSIDE] * len(answers)
    active = list(range(len(answers)))

    while active:
        logits = network.logits(states).float().masked_fill(banned[[phases[index] for index in active]], -torch.inf)
        if len(answers[active[0]].ids) < min_new_tokens:
            logits[:, stops] = -torch.inf
        chosen = _choose(logits, temperature)
        log_probabilities = logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0].tolist()
        going = []
        for slot, (index, token) in enumerate(zip(active, chosen.tolist(), strict=True)):
            answer = answers[index]
            # A closed phrase gets its <seg> even past the budget.
            if len(answer.ids) >= budgets[index] and token != codec.seg:
                continue
            answer.log_probability += log_probabilities[slot]
            if token not in stops:
                answer.ids.append(token)
                if on_token:
                    on_token(answer)
                phases[index] = _next_phase(phases[index], token, codec)
                if len(answer.ids) < budgets[index] or phases[index] == _CLOSED or token == codec.seg:
                    going.append(slot)
        active = [active[slot] for slot in going]
        if active:
            layout = layout[torch.tensor(going)].advanced()
            states = stepper.step(torch.tensor([answers[index].ids[-1] for index in active]), layout)
            for index, state in zip(active, states, strict=True):
                if answers[index].ids[-1] == codec.seg:
                    answers[index].seg_states.append(state)
    return answers


def _choose(logits: Tensor, temperature: float) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    # With the maximum at zero, no temperature can overflow.
    scaled = (logits - logits.amax(-1, keepdim=True)) / max(temperature, 1e-6)
    return torch.multinomial(scaled.softmax(-1), 1)[:, 0]


def _next_phase(phase: int, token: int, codec: Codec) -> int:
    if token == codec.phrase_start:
        return _OPENED
    if token == codec.phrase_end:
        return _CLOSED if codec.style == "seg" else _OUTSIDE
    return _INSIDE if phase in (_OPENED, _INSIDE) else _OUTSIDE


def _banned_tokens(codec: Codec, grounded: bool) -> Tensor:
    """bool [phases, vocabulary]."""
    banned = torch.zeros(4, codec.seg + 1, dtype=torch.bool)
    banned[:, [index for index in codec.control_ids if index <= codec.seg]] = True
    banned[_OUTSIDE, [codec.stop, codec.tokenizer.eos_token_id]] = False
    banned[_OUTSIDE, codec.phrase_start] = not grounded
    banned[_INSIDE, codec.phrase_end] = False
    banned[_CLOSED] = True
    banned[_CLOSED, codec.seg] = False
    return banned
