import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import as_if_trained, needs_cuda, picture, read_row
from hypothesis import given
from hypothesis import strategies as st

from deixis.model import GroundedModel, Region
from deixis.model.attention import plan_attention
from deixis.model.branches import Layout
from deixis.model.conversation import Mention, Target, Turn, describe_turn, locate_turn
from deixis.model.generation import generate
from deixis.model.stepper import Stepper
from deixis.train.losses import box_losses, match
from deixis.train.recipe import LossWeights

CUP = Target((10, 5, 40, 30))
ITEMS = [
    (
        picture(),
        [
            [locate_turn("cup", [CUP, Target((50, 10, 80, 45))])],
            [locate_turn("a very long ladder", [])],
            [describe_turn(Region.box(5, 5, 30, 40), "cup"), Turn(["And?"], ["A ", Mention("cup", [CUP]), "."])],
        ],
    ),
    (None, [[Turn(["Hello"], ["Hi."])], [Turn(["Help"], ["No."])]]),
    (
        picture(40, 70, 1),
        [[describe_turn(Region.point(20, 60), "a dog")], [describe_turn(Region.point(20, 60), "a dot")]],
    ),
]
layouts = st.lists(
    st.tuples(st.integers(0, 6), st.lists(st.integers(1, 5), min_size=1, max_size=4)), min_size=1, max_size=3
)


def summed_loss(network, items):
    row, features, states = read_row(network, items)
    loss = F.cross_entropy(network.logits(states[row.label_slots]), row.labels, reduction="sum")
    if row.mentions:
        proposals = network.propose(features, row.seg_images, states[row.seg_slots], row.phrases)
        boxes = [torch.tensor([t.box for t in mention.targets]).view(-1, 4) / 90 for mention in row.mentions]
        loss = loss + sum(box_losses(proposals, boxes, match(proposals, boxes, LossWeights()), LossWeights()).values())
    return loss


def test_packed_loss_and_gradients_equal_those_of_separate_samples(any_network):
    network = as_if_trained(any_network)
    parts = ("projector", "llm", "lora", "tokens", "head", "sampler")
    parameters = [one.requires_grad_() for part in parts for one in network.parameters_of(part).values()]
    packed = summed_loss(network, ITEMS)
    separate = sum(summed_loss(network, [(image, [one])]) for image, conversations in ITEMS for one in conversations)
    torch.testing.assert_close(packed, separate)
    gradients = [torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (packed, separate)]
    assert sum(bool(gradient.any()) for gradient in gradients[0]) > 0.9 * len(parameters)
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)


def test_an_image_is_in_the_row_once(network):
    row, _, _ = read_row(network, ITEMS)
    assert len(row.image_slots) == 2 * network.codec.image_tokens


def test_batched_greedy_answers_equal_separate_ones_without_a_cache(any_network):
    network, image = as_if_trained(any_network), picture()
    regions = [
        Region.point(3, 4, name="a much longer name"),
        Region.box(20, 10, 80, 40),
        Region.scribble([[5, 5], [60, 30]]),
    ]
    conversations = [[describe_turn(region)] for region in regions] + [[Turn(["Hi"])]]
    row, features, _ = read_row(network, [(image, conversations)], finished=False)
    answers = generate(Stepper(network, "sdpa"), row, network.embed(row, features, True), max_new_tokens=12)
    assert len({tuple(answer.ids) for answer in answers}) > 1

    for conversation, answer in zip(conversations, answers, strict=True):
        alone, features, _ = read_row(network, [(image, [conversation])], finished=False)
        asked, said = network.embed(alone, features, True), network.embed_ids(torch.tensor(answer.ids).long())
        embeddings = torch.cat([asked, F.pad(said, (0, asked.shape[1] - said.shape[1]))])
        layout = Layout.of([(0, [len(embeddings)])], pictured=[0])
        states = network.states(embeddings, layout, plan_attention(layout, "sdpa", torch.float32, network.device))
        assert network.logits(states)[len(alone.ids) - 1 : -1, :256].argmax(1).tolist() == answer.ids


def test_more_regions_than_one_pass_holds_keep_their_order(network):
    model, image = GroundedModel(as_if_trained(network)), picture()
    regions = [Region.point(x, x // 2, name=f"{x}") for x in range(70)]
    together = model.describe(image, regions, max_new_tokens=6)
    assert len(set(together)) > 1
    assert [together[i] for i in (0, 63, 64, 69)] == [
        model.describe(image, [regions[i]], 6)[0] for i in (0, 63, 64, 69)
    ]


@given(layouts)
def test_each_token_sees_exactly_its_own_sample(groups):
    layout = Layout.of(groups)
    expected, at = torch.zeros(len(layout), len(layout), dtype=torch.bool), 0
    for prefix, branches in groups:
        shared, at = list(range(at, at + prefix)), at + prefix
        for length in branches:
            sample, at = shared + list(range(at, at + length)), at + length
            assert layout.position[sample].tolist() == list(range(len(sample)))
            for place, token in enumerate(sample):
                expected[token, sample[: place + 1]] = True
    assert torch.equal(layout.mask(layout), expected)


def assert_backend_equals_plain_attention(backend, groups, device="cpu", dtype=torch.float32, gradients=True):
    torch.manual_seed(0)
    layout = Layout.of(groups)
    inputs = [torch.randn(1, heads, len(layout), 64, device=device, dtype=dtype) for heads in (6, 2, 2)]
    query, key, value = (
        one.requires_grad_(gradients).float().repeat_interleave(6 // one.shape[1], 1) for one in inputs
    )
    plain = (0.2 * query @ key.mT).masked_fill(~layout.mask(layout).to(device), -torch.inf).softmax(-1) @ value
    fast = plan_attention(layout, backend, dtype, torch.device(device))(0, *inputs, 0.2).float()
    tolerance = {"atol": 1e-4, "rtol": 1e-4} if dtype == torch.float32 else {"atol": 0.1, "rtol": 0.05}
    torch.testing.assert_close(fast, plain, **tolerance)
    if gradients:
        weights = torch.randn_like(plain)
        torch.testing.assert_close(*(torch.autograd.grad(one, inputs, weights) for one in (fast, plain)), **tolerance)


BRANCHED, PLAIN = [(70, [30, 9, 41]), (0, [12]), (100, [3, 60])], [(20, [150]), (0, [12]), (64, [33])]


def test_sdpa_equals_plain_attention():
    assert_backend_equals_plain_attention("sdpa", BRANCHED)
    assert_backend_equals_plain_attention("sdpa", [(0, [90] * 4), (70, [50] * 9), (3, [200, 1])])


@given(layouts, st.integers(1, 8))
def test_the_pieces_of_a_row_hold_all_that_its_tokens_see(groups, tokens):
    layout = Layout.of(groups)
    offered = torch.zeros(len(layout), len(layout), dtype=torch.int)
    for prefix, own in layout.pieces(tokens):
        offered[own, prefix] += 1
        offered[own, own] += 1
    assert (offered[layout.mask(layout)] == 1).all()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_forward_equals_plain_attention_on_cpu():
    assert_backend_equals_plain_attention("flex", BRANCHED, gradients=False)


def test_flash_is_called_as_its_interface_asks(monkeypatch):
    def varlen(query, key, value, starts, key_starts, longest, longest_key, *, softmax_scale, causal):
        assert starts.dtype == torch.int32 and torch.equal(starts, key_starts) and longest == longest_key == 170
        pieces = [[one[a:b].transpose(0, 1) for one in (query, key, value)] for a, b in pairwise(starts)]
        options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return torch.cat([F.scaled_dot_product_attention(*piece, **options).transpose(0, 1) for piece in pieces])

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=varlen))
    assert_backend_equals_plain_attention("flash", PLAIN)
    assert_backend_equals_plain_attention("flash", BRANCHED)


@needs_cuda
@pytest.mark.parametrize("backend", ["sdpa", "flex", "auto"])
def test_cuda_backends_equal_plain_attention(backend):
    for groups in (BRANCHED, PLAIN, [(5, [1])]):
        assert_backend_equals_plain_attention(backend, groups, "cuda", torch.bfloat16)


@needs_cuda
def test_flash_equals_plain_attention():
    pytest.importorskip("flash_attn")
    for groups in (PLAIN, BRANCHED):
        assert_backend_equals_plain_attention("flash", groups, "cuda", torch.bfloat16)
