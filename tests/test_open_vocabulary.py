"""The head that reads phrases with a text encoder, and plain chat without the adapters."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import SAMPLER, as_if_trained, build_network, logged, picture, read_row, weights
from torchvision.ops import box_iou

from deixis.model import DeixisError, GroundedModel, Region
from deixis.model.config import HeadSettings, ModelConfig
from deixis.model.conversation import describe_turn
from deixis.model.frames import cell_centres
from deixis.model.nets import matching_head
from deixis.model.nets.aligner import Aligner
from deixis.model.network import GroundedNetwork
from deixis.train.matching_losses import shared_box_losses

OPEN = "model={text_encoder: 'tiny:siglip-text', plain_chat: base, head: {seg_prompt: false}}"
QUIET = "data.max_validation_images=0"


@pytest.fixture
def config(tiny):
    sources = {"backbone": "idefics3", "second_encoder": "dino", "text_encoder": "siglip-text", "sam": "sam2"}
    head = HeadSettings(width=16, image_blocks=1)
    return ModelConfig(**{k: tiny(v) for k, v in sources.items()}, sampler=SAMPLER, head=head, plain_chat="base")


@pytest.fixture
def model(config):
    torch.manual_seed(0)
    return GroundedModel(as_if_trained(GroundedNetwork(config)))


def random_boxes(*shape):
    corners = torch.rand(*shape, 2, 2, generator=torch.Generator().manual_seed(0)).sort(-2).values
    return corners.flatten(-2)


def test_the_aligner_is_siglips_own_text_encoder_and_pooling(tiny):
    source = tiny("siglip-text")
    siglip, aligner = transformers.AutoModel.from_pretrained(source), Aligner(source, 32, torch.float32)
    patches, pooling = torch.randn(5, 1, 32), siglip.vision_model.head
    alone = pooling.attention(pooling.probe.expand(5, -1, -1), patches, patches)[0]
    torch.testing.assert_close(aligner.patches(patches), torch.nn.functional.normalize(alone, dim=-1))
    ids = aligner.tokenizer(["a dog"], padding="max_length", max_length=64, return_tensors="pt").input_ids
    wanted = torch.nn.functional.normalize(siglip.text_model(ids).pooler_output)
    torch.testing.assert_close(aligner.phrases(["a dog"]), wanted)
    with pytest.raises(DeixisError, match="the SigLIP model that the backbone's tower began as"):
        Aligner(tiny("dino"), 32, torch.float32)


def test_shares_of_rivals_equal_a_comparison_of_all_pairs():
    boxes, images, logits = random_boxes(2, 30), torch.tensor([0, 1, 1]), torch.randn(3, 30)
    cues = matching_head._place_cues(logits, boxes, images)
    for phrase, image in enumerate(images):
        x1, y1, x2, y2 = boxes[image].T
        size, weights = ((x2 - x1) * (y2 - y1)).sqrt(), logits[phrase].sigmoid().square()
        for axis, measure in enumerate([(x1 + x2) / 2, (y1 + y2) / 2, size]):
            before, after = measure[:, None] < measure - 0.2 * size, measure[:, None] >= measure + 0.2 * size
            torch.testing.assert_close(cues[phrase, axis], 2 * weights @ before.float() / weights.sum())
            torch.testing.assert_close(cues[phrase, 3 + axis], 2 * weights @ after.float() / weights.sum())


def test_a_box_is_pooled_over_its_own_cells():
    weights = matching_head._box_weights(torch.tensor([[0.5, 0.0, 1.0, 0.25]]), 8, 1).view(8, 8)
    assert weights[:2, 4:].sum() == pytest.approx(1, abs=1e-4) and weights[:2, 4:].min() > 0.05


def test_boxes_vote_and_a_faint_rival_gives_way_to_a_clear_find():
    boxes = torch.tensor([[[0.1, 0.1, 0.5, 0.5], [0.1, 0.1, 0.54, 0.5], [0.6, 0.6, 0.9, 0.9], [0.0, 0.7, 0.2, 0.9]]])
    boxes = torch.cat([boxes, torch.tensor([[[0.2, 0.2, 0.3, 0.3]]])], 1)  # a part of the first
    proposals = matching_head.SharedProposals(torch.tensor([[0.9, 0.85, 0.6, 0.3, 0.8]]).logit(), boxes, None)
    found, scores = proposals.select(0, 0.2)
    assert scores.tolist() == pytest.approx([0.9, 0.4]) and 0.51 < found[0, 2] < 0.53
    torch.testing.assert_close(found[1], boxes[0, 2])
    assert len(proposals.select(0, 0)[0]) == 3 and not len(proposals.select(0, 0.95)[0])


def test_the_losses_lead_to_each_object_and_to_nothing_for_an_absent_phrase():
    wanted = [torch.tensor([[0.05, 0.1, 0.45, 0.9], [0.6, 0.5, 0.9, 0.8]]), torch.zeros(0, 4)]
    centres = cell_centres(torch.zeros(1, 8, 8)).flatten(0, 1)
    logits, reach = torch.full((2, 64), -1.0, requires_grad=True), torch.full((64, 4), -2.5, requires_grad=True)
    optimizer = torch.optim.Adam([logits, reach], 0.05)
    for _ in range(150):
        boxes = centres.repeat(1, 2) + reach.exp() * torch.tensor([-1, -1, 1, 1])
        proposals = matching_head.SharedProposals(logits, boxes.expand(2, -1, -1), None)
        optimizer.zero_grad()
        sum(shared_box_losses(proposals, wanted)[0].values()).backward()
        optimizer.step()
    found = proposals.select(0, 0.3)[0]
    assert len(found) == 2 and box_iou(wanted[0], found).amax(1).min() > 0.9
    assert not len(proposals.select(1, 0.2)[0])


def test_a_phrase_scores_the_same_however_it_is_typed_or_accompanied(model):
    def found(phrases, index=0):
        one = model.ground(picture(), phrases, threshold=0, limit=1)[index].instances[0]
        return [*one.box, one.score]

    alone = found(["red cup"])
    assert found(["dog"] * 70 + ["  Red   CUP"], 70) == pytest.approx(alone, abs=1e-3)
    assert found(["dog"]) != pytest.approx(alone, abs=1e-4)
    with pytest.raises(DeixisError, match="longer than the limit"):
        model.ground(picture(), "dog " * 5000)


def test_plain_chat_is_the_base_models_and_regions_get_the_adapters(model, config):
    base = GroundedModel.from_base(config, "fp32").chat(picture(), "Why?", max_new_tokens=12).text
    assert model.chat(picture(), "Why?", max_new_tokens=12).text == base
    asked = picture(), ["What is <region>?", "Why?"], [[Region.point(9, 9)], []]
    pointed, plain = model.chat_many(*asked, max_new_tokens=12)
    model.network.config = config.model_copy(update={"plain_chat": None})
    adapted = model.chat_many(*asked, max_new_tokens=12)
    assert plain.text == base != adapted[1].text and pointed.text == adapted[0].text


def test_the_head_and_the_language_model_train_without_each_other(train, tmp_path, monkeypatch):
    def refuse(*_):
        raise AssertionError("it was not needed")

    alone = "ground={train: {sampler: 3e-3, head: 5e-3}, tasks: {region: 2}, loss: {language: 0}, samples: 320}"
    with monkeypatch.context() as patched:
        patched.setattr(GroundedNetwork, "states", refuse)
        train("ground", tmp_path, OPEN, QUIET, alone, "ground.train.sam_decoder=0", "ground.flip=false")
    for name in ("focal", "caption"):
        losses = logged(tmp_path / "stage2_ground", name)
        assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    grounder = GroundedModel.from_pretrained(tmp_path / "stage2_ground/model")
    assert grounder.network.trained == {"head", "sampler"} and grounder.ground(picture(), "cup", 0, limit=1)
    with pytest.raises(DeixisError, match="cannot ground its answers"):
        grounder.chat(picture(), "What is here?", grounded=True)

    monkeypatch.setattr(GroundedNetwork, "propose", refuse)
    speaking = "chat={train: {head: 0, projector: 0}, tasks: {presence: 0, chat: 0}, samples: 8}"
    train("chat refer", tmp_path, OPEN, QUIET, speaking, "refer.samples=8", "refer.tasks.marks=9", "refer.batch=4")
    configs = (
        json.loads((tmp_path / f"{one}/model/config.json").read_text()) for one in ("stage3_chat", "stage4_refer")
    )
    # Marks are asked about in plain chat, which must then use what it has learned.
    assert [one["model"]["plain_chat"] for one in configs] == ["base", None]


def test_fine_tuning_reaches_sam_and_keeps_what_the_rivals_have_learned(train, tmp_path):
    run = train("ground", tmp_path / "first", OPEN, QUIET, "ground.samples=8")
    assert logged(run / "stage2_ground", "dice")[0] > 0
    recipe = f"init={run}/stage2_ground/model"
    train("ground", tmp_path / "second", recipe, QUIET, "ground.samples=8", "ground.train.head=1e-9")
    first, second = (weights(tmp_path / f"{one}/stage2_ground/model")["head.rivals"] for one in ("first", "second"))
    assert first.norm(dim=1).min() > 1
    torch.testing.assert_close(first, second, atol=1e-6, rtol=0)
    with pytest.raises(DeixisError, match="add init=null"):
        train("ground", tmp_path / "third", recipe, OPEN)


@pytest.mark.parametrize("regions_as, by_place, by_look", [("token", False, True), ("coordinates", True, False)])
def test_a_region_can_be_its_token_or_its_coordinates_alone(tiny, regions_as, by_place, by_look):
    network = build_network(tiny, regions_as=regions_as)
    rows = [read_row(network, [(picture(), [[describe_turn(Region.point(x, 9), "a")]])]) for x in (9, 70)]
    tokens = [network.region_tokens(row, features) for row, features, _ in rows]
    assert (not torch.equal(rows[0][0].ids, rows[1][0].ids), not torch.equal(*tokens)) == (by_place, by_look)


def test_zooming_describes_a_small_region_in_its_own_crop(model):
    image, mask = picture(400, 200), np.zeros((200, 400), bool)
    mask[190:, 380:] = True
    whole = Region.box(0, 0, 300, 200)
    zoomed = model.describe(image, [Region.box(180, 80, 220, 120), whole, Region.mask(mask)], 6, zoom=True)
    assert zoomed == [
        *model.describe(image.crop((150, 50, 250, 150)), [Region.box(30, 30, 70, 70)], 6),
        *model.describe(image, [whole], 6),
        *model.describe(image.crop((300, 100, 400, 200)), [Region.mask(mask[100:, 300:])], 6),
    ]
