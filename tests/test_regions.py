import numpy as np
import pytest
import torch
from helpers import SAMPLER, as_if_trained, needs_cuda, picture, read_row

from deixis.model import DeixisError, Region
from deixis.model.config import SamplerSettings
from deixis.model.conversation import describe_turn
from deixis.model.nets.sampler import RegionSampler, farthest_points
from deixis.model.row import region_geometry

SIZE = (200, 80)


def block(x1, y1, x2, y2):
    mask = np.zeros(SIZE[::-1], bool)
    mask[y1:y2, x1:x2] = True
    return mask


UPPER_RIGHT = [
    Region.point(160, 20),
    Region.box(150, 10, 170, 30),
    Region.scribble([[152, 12], [160, 28], [168, 12]]),
    Region.mask(block(150, 10, 170, 30)),
]


def sample(sampler, dense, regions, settings=SAMPLER, **options):
    geometry = region_geometry(regions, [SIZE] * len(regions), settings)
    return sampler(dense, torch.arange(len(regions)) % len(dense), geometry, **options)


@pytest.mark.parametrize("settings", [SAMPLER, SamplerSettings(width=24)])
def test_fast_sampler_equals_the_reference(settings):
    torch.manual_seed(0)
    sampler, dense = RegionSampler(24, 8, settings), torch.randn(2, 8, 8, 24, requires_grad=True)
    regions = [Region.box(5, 5, 190, 70), *UPPER_RIGHT]
    fast, plain = (sample(sampler, dense, regions, settings, reference=reference) for reference in (False, True))
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-4)
    inputs, weights = [dense, *sampler.parameters()], torch.randn_like(fast)
    torch.testing.assert_close(
        *(torch.autograd.grad(one, inputs, weights) for one in (fast, plain)), atol=1e-3, rtol=1e-3
    )


@needs_cuda
@pytest.mark.parametrize("width", [20, 128])
def test_the_triton_sampler_equals_the_reference(width):
    torch.manual_seed(0)
    settings = SamplerSettings(width=width)
    sampler, dense = RegionSampler(24, 8, settings).cuda(), torch.randn(2, 8, 8, 24).cuda().requires_grad_()
    for block in sampler.blocks:
        block.norm.weight.data.normal_()  # a negative scale turns the maximum into a minimum
    fast, plain = (sample(sampler, dense, UPPER_RIGHT, settings, reference=reference) for reference in (False, True))
    inputs, weights = [dense, *sampler.parameters()], torch.randn_like(fast)
    for ours, theirs in zip(*([one, *torch.autograd.grad(one, inputs, weights)] for one in (fast, plain)), strict=True):
        assert (ours - theirs).norm() < 5e-3 * theirs.norm()


def test_geometry_equals_a_plain_search():
    geometry = region_geometry(UPPER_RIGHT[1:2], [SIZE], SAMPLER)
    points = geometry.points[0].numpy()
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    for step, centre in enumerate(centres := geometry.centres[0][0].tolist()):
        if step:
            gaps = distances[centres[:step]].min(0)
            assert gaps[centre] == pytest.approx(gaps.max(), abs=1e-6)
        assert distances[centre, geometry.neighbours[0][0, step]] == pytest.approx(
            np.sort(distances[centre])[:4], abs=1e-6
        )
    assert farthest_points(np.array([[[0.0], [1], [10], [4]]]), 4).tolist() == [[0, 2, 3, 1]]


@pytest.mark.parametrize("region", UPPER_RIGHT, ids=lambda region: region.kind)
def test_x_and_y_are_not_swapped(region):
    torch.manual_seed(0)
    dense = torch.randn(1, 8, 8, 24, requires_grad=True)
    sample(RegionSampler(24, 8, SAMPLER), dense, [region]).square().sum().backward()
    rows, columns = dense.grad[0].abs().sum(-1).nonzero().T
    assert set(rows.tolist()) <= {0, 1, 2, 3} and set(columns.tolist()) <= {5, 6, 7} and len(rows)


def region_token(network, region):
    row, features, _ = read_row(network, [(picture(*SIZE), [[describe_turn(region)]])], finished=False)
    return network.embed(row, features, with_regions=True)[row.region_slots]


def test_tokens_are_deterministic_and_tell_shapes_with_one_box_apart(network):
    left = Region.mask(block(20, 10, 40, 70) | block(20, 60, 180, 70))
    right = Region.mask(block(160, 10, 180, 70) | block(20, 10, 180, 20))
    assert left.bounds(SIZE) == right.bounds(SIZE)
    assert torch.equal(region_token(network, left), region_token(network, left))
    assert (region_token(network, left) - region_token(network, right)).norm() > 0.1 * region_token(
        network, left
    ).norm()


@pytest.mark.parametrize("make, where", [(Region.point, (160, 20)), (Region.box, (150, 10, 170, 30))])
def test_a_snapped_region_is_sams_mask_plus_the_prompt_path(network, monkeypatch, make, where):
    network = as_if_trained(network)
    outline = block(100, 0, 200, 40)
    monkeypatch.setattr(network.sam, "outline", lambda *_: torch.from_numpy(outline) * 20.0 - 10)
    as_mask = region_token(network, Region.mask(outline))
    assert not torch.allclose(region_token(network, make(*where, snap=True)), as_mask)
    network.prompt_path.weight.zero_()
    torch.testing.assert_close(region_token(network, make(*where, snap=True)), as_mask)
    assert not torch.allclose(region_token(network, make(*where)), as_mask)


def test_points_of_a_mask_lie_in_it_and_cover_it():
    mask = block(0, 0, 10, 10) | block(190, 70, 200, 80)
    x, y = (Region.mask(mask).sample_points(SIZE, 512) * SIZE).astype(int).T
    assert mask[y, x].all() and (x < 100).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: Region.box(30, 10, 20, 40), "x1 < x2"),
        (lambda: Region.point(float("nan"), 1), "finite"),
        (lambda: Region.scribble([]), "x, y pairs"),
        (lambda: Region.mask(np.zeros((4, 4))), "empty"),
        (lambda: Region.mask(np.ones(SIZE)).bounds(SIZE), r"the image's is \(80, 200\)"),
        (lambda: Region.point(20, 160).bounds(SIZE), "outside the 200 x 80 image"),
        (lambda: Region.box(200, 0, 300, 50).bounds(SIZE), "outside"),
    ],
)
def test_bad_regions_are_named(make, cause):
    with pytest.raises(DeixisError, match=cause):
        make()
