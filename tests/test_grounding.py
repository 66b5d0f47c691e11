import math

import numpy as np
import pytest
import torch
from helpers import as_if_trained, build_network, picture, read_row

from deixis.model import DeixisError, GroundedModel, Region, generation
from deixis.model.conversation import GROUNDING_REQUEST, Mention, Turn
from deixis.model.drawing import draw_marks
from deixis.model.nets.head import Proposals
from deixis.model.stepper import Stepper
from deixis.train.losses import box_losses, mask_losses, match
from deixis.train.recipe import LossWeights

ONE_EACH = LossWeights(cells_per_object=1)


def make_model_say(monkeypatch, codec, text):
    script = iter([*codec.tokenizer(text, add_special_tokens=False)["input_ids"], codec.stop])

    def choose(logits, _temperature):
        token = next(script)
        assert logits[0, token].isfinite()
        return torch.tensor([token])

    monkeypatch.setattr(generation, "_choose", choose)


def test_generation_reads_the_states_that_training_reads(any_network, monkeypatch):
    network, image, calls = as_if_trained(any_network), picture(), []
    network.head.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    answer = [Mention("A cat", []), ", ", Mention("cups", []), " and ", Mention("a café", [])]
    row, features, states = read_row(network, [(image, [[Turn(["What?" + GROUNDING_REQUEST], answer)]])])
    network.propose(features, row.seg_images, states[row.seg_slots], row.phrases)

    space = " " * network.codec.template.before_answer.endswith(" ")
    said = f"<g_s>{space}A cat<g_e><seg>,<g_s> cups<g_e><seg> and<g_s> a café<g_e><seg>"
    make_model_say(monkeypatch, network.codec, said)
    reply = GroundedModel(network).chat(image, "What?", grounded=True)
    torch.testing.assert_close(calls[0], calls[1], atol=1e-4, rtol=1e-4)
    assert reply.text == "A cat, cups and a café"
    assert [(one.phrase, one.span) for one in reply.groundings] == [
        ("A cat", (0, 5)),
        ("cups", (7, 11)),
        ("a café", (16, 22)),
    ]


def test_sampled_markup_is_always_well_formed_and_only_on_request(network, monkeypatch):
    network, real = as_if_trained(network), generation._choose
    monkeypatch.setattr(
        generation, "_choose", lambda logits, _: real(logits + 5 * (torch.arange(logits.shape[1]) >= 256), 1)
    )
    codec = network.codec
    row, features, _ = read_row(network, [(picture(), [[Turn(["?"])]] * 40)], finished=False)
    options = {"embeddings": network.embed(row, features, False), "max_new_tokens": 15}
    answers = generation.generate(Stepper(network, "sdpa"), row, grounded=True, **options)
    assert any(answer.seg_states for answer in answers)
    for answer in answers:
        markers = [token for token in answer.ids if token in codec.control_ids]
        assert markers == ([codec.phrase_start, codec.phrase_end, codec.seg] * 15)[: len(markers)]
        assert len(answer.seg_states) == len(codec.phrase_ranges(answer.ids))
    assert not any(
        codec.control_ids & set(answer.ids) for answer in generation.generate(Stepper(network, "sdpa"), row, **options)
    )


@pytest.mark.parametrize("count", [0, 1, 9])
def test_a_phrase_has_any_number_of_instances(network, monkeypatch, count):
    boxes = torch.tensor([[i / 10, 0.2, (i + 0.9) / 10, 0.6] for i in range(9)]).repeat(2, 1)  # each one twice
    logits = torch.tensor([1.0 + i if i < count else -9 for i in range(9)]).repeat(2)
    monkeypatch.setattr(network, "propose", lambda *_: Proposals(logits[None], boxes[None], None))
    (found,) = GroundedModel(as_if_trained(network)).ground(picture(100, 50), ["coin"])
    expected = [(10 * i, 10, 10 * i + 9, 30) for i in reversed(range(count))]
    np.testing.assert_allclose([one.box for one in found.instances], expected, atol=1e-4)
    assert all(one.mask.shape == (50, 100) and one.mask.dtype == bool for one in found.instances)


def test_phrases_are_grounded_alike_together_and_alone(network):
    model, phrases = GroundedModel(as_if_trained(network)), ["cup", "a cupboard door"]
    together = model.ground(picture(), phrases, threshold=0)
    scores = [[one.score for one in found.instances] for found in together]
    assert scores[0] != scores[1]
    for phrase, expected in zip(phrases, scores, strict=True):
        assert [one.score for one in model.ground(picture(), phrase, 0)[0].instances] == pytest.approx(
            expected, abs=1e-5
        )


def test_boxes_as_text_become_instances(tiny, monkeypatch):
    model = GroundedModel(as_if_trained(build_network(tiny, style="text")))
    said = " Two<g_s> cups<g_e> [0, 500, 249, 999] [500, 0, 999, 499] and no<g_s> dog<g_e> []."
    make_model_say(monkeypatch, model.network.codec, said)
    reply = model.chat(picture(200, 80), "What?", grounded=True)
    assert reply.text == "Two cups and no dog."
    cups, dog = reply.groundings
    np.testing.assert_allclose([one.box for one in cups.instances], [(0, 40, 50, 80), (100, 0, 200, 40)], atol=0.2)
    assert dog.instances == [] and reply.text[slice(*dog.span)] == "dog"

    make_model_say(monkeypatch, model.network.codec, " [500, 0, 999, 499]")
    assert model.ground(picture(200, 80), ["cup"])[0].instances[0].box == cups.instances[1].box


def test_marks_are_painted_and_cited(network, monkeypatch):
    mask, image, shown = np.tri(50, 90, dtype=bool), picture(), []
    marks = [Region.box(60, 5, 85, 25), Region.mask(mask)]
    network.tower.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0][0]))
    make_model_say(monkeypatch, network.codec, " Mark 2, not mark 1 or mark 7.")
    reply = GroundedModel(network).chat(image, "Which mark is the dog?", marks=marks)
    assert torch.equal(shown[0], network.tower.prepare(draw_marks(image, marks)))
    assert not torch.equal(shown[0], network.tower.prepare(image))
    second, first = reply.groundings
    assert second.phrase == "Mark 2" and np.array_equal(second.instances[0].mask, mask)
    assert first.instances[0].box == (60, 5, 85, 25)


def test_a_second_question_runs_no_encoder_and_another_image_does(network):
    model, runs = GroundedModel(network), []
    network.tower.register_forward_hook(lambda *_: runs.append(1))
    for seed, expected in [(0, 1), (0, 1), (1, 2)]:
        model.chat(picture(seed=seed), "?", max_new_tokens=1)
        assert len(runs) == expected
    model.forget()
    model.chat(picture(seed=1), "?", max_new_tokens=1)
    assert len(runs) == 3


@pytest.mark.parametrize("temperature", [0, 1e-30, 0.001, 1])
def test_half_precision_generates_at_any_temperature(network, temperature):
    network.place(torch.device("cpu"), torch.bfloat16, torch.bfloat16)
    assert GroundedModel(network).chat(picture(), "?", temperature=temperature, max_new_tokens=5).text


def test_untrained_parts_refuse_instead_of_answering_with_noise(network):
    with pytest.raises(DeixisError, match="no stage has trained its head"):
        GroundedModel(network).ground(picture(), ["dog"])
    with pytest.raises(DeixisError, match="no stage has trained its sampler"):
        GroundedModel(network).describe(picture(), [Region.point(1, 1)])


def test_matching_is_optimal_where_greedy_is_not():
    cells = torch.tensor([[[0.2, 0, 0.6, 1], [0.0, 0, 0.4, 1], [0.9, 0.9, 1, 1]]])
    objects = torch.tensor([[0.15, 0, 0.55, 1], [0.3, 0, 0.7, 1]])  # both are nearest to cell 0
    matching = match(Proposals(torch.zeros(1, 3), cells, None), [objects], ONE_EACH)
    assert (matching.objects.tolist(), matching.cells.tolist()) == ([0, 1], [1, 0])


def test_losses_equal_cases_worked_by_hand():
    proposals = Proposals(torch.zeros(2, 1), torch.tensor([[[0, 0, 0.5, 0.5]]] * 2), None)
    boxes = [torch.tensor([[0, 0, 1, 0.5]]), torch.zeros(0, 4)]
    losses = box_losses(proposals, boxes, match(proposals, boxes, ONE_EACH), ONE_EACH)
    losses |= mask_losses(torch.zeros(1, 2, 2), torch.tensor([[[1.0, 0], [0, 0]]]))
    expected = {"focal": math.log(2) / 4, "l1": 0.75, "giou": 0.5, "bce": math.log(2), "dice": 0.5}
    assert {name: float(value) for name, value in losses.items()} == pytest.approx(expected, abs=1e-5)
