import itertools
import math

import pytest
import torch
from conftest import FAMILIES
from helpers import as_if_trained, build_network, picture

from deixis.model import DeixisError, GroundedModel, Region, label_search
from deixis.model.attention import plan_attention
from deixis.model.companions import RecognizerConfig
from deixis.model.label_rows import Labelled
from deixis.model.nets.recognizer import RecognizerNetwork
from deixis.model.recognizer import Recognizer

BOX = Region.box(5, 5, 40, 30)


def build_recognizer(tiny, backbone="idefics3", sam=None, **settings):
    torch.manual_seed(0)
    network = RecognizerNetwork(RecognizerConfig(backbone=tiny(backbone), **settings))
    for part in network.PARTS:
        for parameter in network.parameters_of(part).values():
            parameter.data += 0.1 * torch.randn_like(parameter)
            parameter.requires_grad_()
    return network


def features(network, *seeds):
    return network.tower(torch.stack([network.tower.prepare(picture(seed=seed)) for seed in seeds]))


def loss_and_gradients(network, *rows):
    loss = sum(network.loss(network.labels.pack(images), tower) for images, tower in rows)
    return loss, torch.autograd.grad(loss, [one for one in network.parameters() if one.requires_grad])


def test_labels_are_independent_so_their_order_and_packing_change_nothing(tiny):
    network = build_recognizer(tiny)
    tower, labels = features(network, 0, 1), [network.labels.encode(one) for one in ("dog", "door", "hot dog")]
    regions = [(network.labels.cells(BOX, (90, 50)), labels[1])]
    expected = loss_and_gradients(network, ([Labelled(labels, regions), Labelled(labels[:1])], tower))
    reordered = [([Labelled(labels[::-1], regions), Labelled(labels[:1])], tower)]
    apart = [([one], tower[:1]) for one in (*(Labelled([label]) for label in labels), Labelled([], regions))]
    for rows in (reordered, [*apart, ([Labelled(labels[:1])], tower[1:])]):
        torch.testing.assert_close(loss_and_gradients(network, *rows), expected, atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_image_tokens_see_each_other_both_ways_and_text_does_not(tiny):
    network = build_recognizer(tiny)
    row = network.labels.pack([Labelled([network.labels.encode("dog")])])
    attend = plan_attention(network.labels.two_way(row.layout), "sdpa", network.dtype, network.device)
    embeddings, first, last = network.embed(row, features(network, 0)), *row.image_slots[[0, -1]].tolist()

    def first_changed_by(slot):
        changed = embeddings.index_add(0, torch.tensor([slot]), torch.randn_like(embeddings[:1]))
        before, after = (network.states(one, row.layout, attend) for one in (embeddings, changed))
        return int(((before - after).abs().amax(1) > 1e-6).nonzero()[0])

    assert (first_changed_by(last), first_changed_by(last + 2)) == (first, last + 2)


def test_it_keeps_the_first_blocks_and_if_asked_the_last(tiny):
    def blocks(**shape):
        network = build_recognizer(tiny, "qwen3", image_side=32, **shape)
        return [layer.mlp.up_proj.weight.sum().item() for layer in network.language.layers]

    whole = blocks(blocks=3)
    assert blocks(blocks=1) == whole[:1] and blocks(blocks=1, last_block=True) == whole[::2]
    with pytest.raises(DeixisError, match="asks for 4 blocks; its backbone has 3"):
        blocks(blocks=3, last_block=True)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "joined"])
def test_a_labels_score_is_the_probability_that_training_gives_it(tiny, family):
    network, reference = (build_recognizer(tiny, blocks=1, last_block=True, **FAMILIES[family]) for _ in range(2))
    letters = network.labels.encode("abc")[1:]
    for one in (network, reference):
        one.adapter.prior.weight.data[:, letters] += 20
    model = GroundedModel(as_if_trained(build_network(tiny, **FAMILIES[family])))
    model.recognizer = Recognizer.beside(model.network, network)
    assert model.recognizer.shares_tower
    for region, search in ((None, "one-shot"), (BOX, "one-shot"), (None, "greedy"), (None, "beam")):
        found = model.recognize(picture(), 5, region, search=search)
        assert len({one.text for one in found}) == 5 and found == sorted(found, key=lambda one: -one.score)
        tokens = reference.labels.encode(found[-1].text)[1:]
        asked = Labelled([], [(reference.labels.cells(BOX, (90, 50)), tokens)]) if region else Labelled([tokens])
        loss = reference.loss(reference.labels.pack([asked]), features(reference, 0))
        assert -math.log(found[-1].score) == pytest.approx(loss.item(), abs=1e-3)


class TableSpeller:
    """Labels of up to three tokens out of three, with random probabilities."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.paths = [path for length in range(4) for path in itertools.product(range(3), repeat=length)]
        self.tokens = (2 * torch.randn(len(self.paths), 3)).softmax(1).tolist()
        self.ends = [1.0 if len(path) == 3 else torch.rand(()).item() * bool(path) for path in self.paths]
        self.passes = 0

    def first_tokens(self, count):
        return self.next_tokens([0], count)[0]

    def read(self, paths):
        self.passes += 1
        states = [self.paths.index(path) for path in paths]
        return torch.tensor(states), [self.ends[state] for state in states]

    def next_tokens(self, states, count):
        return [sorted(enumerate(self.tokens[state]), key=lambda pair: -pair[1])[:count] for state in states]

    def spell(self, path):
        return "".join(map(str, path))

    def probability(self, path):
        before = [self.paths.index(path[:length]) for length in range(len(path))]
        steps = ((1 - self.ends[at]) * self.tokens[at][token] for at, token in zip(before, path, strict=True))
        return math.prod(steps) * self.ends[self.paths.index(path)]


@pytest.mark.parametrize("seed", range(5))
def test_one_shot_finds_the_likeliest_labels_in_a_few_passes_though_they_share_first_tokens(seed):
    speller = TableSpeller(seed)
    best = sorted(speller.paths[1:], key=speller.probability, reverse=True)[:8]
    found = label_search.one_shot(speller, 8)
    assert [one.text for one in found] == list(map(speller.spell, best)) and speller.passes <= 4
    assert [one.score for one in found] == pytest.approx(list(map(speller.probability, best)))
    assert [one.text for one in label_search.one_by_one(speller, 8, beams=9)] == [one.text for one in found]


def test_ground_all_outlines_each_label_and_mistakes_are_named(tiny, network):
    model = GroundedModel(as_if_trained(network))
    assert not model.can_recognize
    with pytest.raises(DeixisError, match="has no recognizer"):
        model.recognize(picture())
    shared = Recognizer.beside(network, build_recognizer(tiny))
    network.trained.add("tower")
    model.recognizer = Recognizer.beside(network, build_recognizer(tiny))
    labels = [one.text for one in model.recognize(picture(), 3)]
    assert model.can_recognize and not model.recognizer.shares_tower
    assert labels == [one.text for one in shared.recognize(model.encode(picture()), 3, None, "one-shot")]
    assert [one.phrase for one in model.ground_all(picture(), 3, threshold=1)] == labels
    assert model.recognize(picture(), 1, Region.point(20, 20, snap=True))
    for wrong in ({"top_k": 0}, {"search": "all"}, {"region": [1, 2]}, {"region": Region.point(500, 1)}):
        with pytest.raises(DeixisError):
            model.recognize(picture(), **wrong)
