import itertools

import pytest
import torch

from deixis.model.captioner import beam_search
from deixis.model.companions import CaptionerConfig
from deixis.model.nets.captioner import EDGE, FIRST_WORD, CaptionDecoder
from deixis.train.caption_losses import PADDING, caption_losses


def build_decoder(attention, words="abc"):
    torch.manual_seed(0)
    config = CaptionerConfig(attention=attention, width=6, attention_width=4, words=list(words))
    decoder = CaptionDecoder(config, 5).double()
    for parameter in decoder.parameters():
        parameter.data.normal_(std=0.7)
    return decoder, torch.randn(3, 2, 5).double()  # three images of two cells


def test_the_hard_estimator_has_the_exact_gradient_as_its_mean():
    (decoder, features), words, entropy = build_decoder("hard"), torch.tensor([[[2, 4, EDGE]]]), 0.3
    decoder.score.weight.data *= 4
    exact = estimated = plain = 0
    for places in itertools.product(range(2), repeat=3):
        # The cost and the probability of reading these cells, step by step.
        memory = decoder.remember(features[:1])
        (hidden, cell), cost, probability = decoder.begin(memory, 1), 0, 1
        for before, word, place in zip([EDGE, 2, 4], [2, 4, EDGE], places, strict=True):
            embedded = decoder.embed(torch.tensor([[before]]))
            weights = decoder.attend(memory, embedded, hidden)
            hidden, cell, context, _ = decoder.advance(memory, embedded, hidden, cell, weights, torch.tensor([[place]]))
            cost += entropy * (weights.exp() * weights).sum() - decoder.predict(embedded, hidden, context)[0, 0, word]
            probability = probability * weights[0, 0, place].exp()
        exact += probability * cost
        chosen = torch.tensor(places)[:, None, None]
        losses = caption_losses(decoder, features[:1], words, 0, entropy, lambda step, _, cells=chosen: cells[step])
        plain += probability.detach() * (losses["hard"] - entropy * losses["spread"])
        estimated += probability.detach() * losses["reinforce"]
    exact, estimated, plain = (
        torch.autograd.grad(total, list(decoder.parameters()), retain_graph=True)
        for total in (exact, plain + estimated, plain)
    )
    torch.testing.assert_close(estimated, exact, atol=1e-4, rtol=1e-4)
    assert max((one - other).abs().max() for one, other in zip(plain, exact, strict=True)) > 0.01


@pytest.mark.parametrize("attention", ["soft", "none"])
def test_padding_and_neighbours_change_no_loss(attention):
    decoder, features = build_decoder(attention)
    words = torch.tensor([[[2, 3, EDGE], [4, EDGE, PADDING]], [[3, EDGE, PADDING], [PADDING] * 3]])
    together = caption_losses(decoder, features[:2], words, 0, 0)
    captions = ((0, [2, 3, EDGE]), (0, [4, EDGE]), (1, [3, EDGE]))
    apart = [caption_losses(decoder, features[[image]], torch.tensor([[ids]]), 0, 0) for image, ids in captions]
    torch.testing.assert_close(together, {name: sum(one[name] for one in apart) for name in together})
    assert ("coverage" in together) == (attention == "soft")


def test_the_penalty_is_on_each_cells_attention_over_a_caption():
    decoder, features = build_decoder("soft")
    decoder.score.weight.data.zero_()  # each of 5 steps gives half to each of 2 cells
    losses = caption_losses(decoder, features[:1], torch.tensor([[[2, 3, 2, 3, EDGE]]]), 0, 0)
    assert losses["coverage"].item() == pytest.approx(2 * (1 - 2.5) ** 2)


@torch.no_grad()
@pytest.mark.parametrize("attention", ["soft", "hard"])
def test_a_wide_beam_finds_the_likeliest_caption_of_each_image(attention):
    decoder, features = build_decoder(attention)
    decoder.output.bias[EDGE] -= 2
    captions = [list(one) for n in (1, 2, 3) for one in itertools.product(range(FIRST_WORD, FIRST_WORD + 3), repeat=n)]

    def surprise(image, ids):
        losses = caption_losses(decoder, image[None], torch.tensor([[[*ids, EDGE]]]), 0, 0, lambda _, w: w.argmax(-1))
        return losses.get("hard", losses["language"])

    for image, (ids, maps) in zip(features, beam_search(decoder, features, 200, 3), strict=True):
        assert ids == min(captions, key=lambda one: surprise(image, one))
        torch.testing.assert_close(maps.sum(1), torch.ones(len(ids)))


@torch.no_grad()
@pytest.mark.parametrize("ending, length", [(-1e4, 7), (1e4, 1), (0, None)])
def test_there_is_always_a_caption_and_it_is_the_same_in_a_batch(ending, length):
    decoder, features = build_decoder("soft", "abcdefgh")
    decoder.output.bias[EDGE] = ending
    together = [ids for ids, _ in beam_search(decoder, features, 3, 7)]
    assert together == [beam_search(decoder, one[None], 3, 7)[0][0] for one in features]
    assert all(min(ids) >= FIRST_WORD and length in (None, len(ids)) for ids in together)
