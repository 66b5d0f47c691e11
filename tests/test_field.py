import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import mask_iou
from panels import PANELS, photograph, write_field, write_scene
from PIL import Image
from safetensors.torch import load, save_file
from scipy.spatial.transform import Rotation

from deixis.data import demo
from deixis.data.nerfstudio import read_nerfstudio
from deixis.model import Camera, DeixisError, LanguageField
from deixis.model.field.fusion import fuse_depth
from deixis.model.field.gaussians import MIN_ALPHA, Blend, Gaussians


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("scene"))


@pytest.fixture(scope="module")
def folder(scene, tmp_path_factory):
    return write_field(scene, tmp_path_factory.mktemp("field"))


@pytest.fixture(scope="module")
def field(folder):
    return LanguageField.load(folder)


def test_masks_of_one_thing_become_one_region(field):
    assert [(region.caption, len(region.captions_by_view)) for region in field.regions] == [(p[0], 3) for p in PANELS]


@pytest.mark.parametrize("text, number", [("fruit", 1), ("a bike", 2)])
def test_a_query_finds_its_object_in_3d_and_in_any_view(field, text, number):
    caption, _, (x1, x2), (y1, y2), distance = PANELS[number]
    (match,) = field.query(text)
    assert match.caption == caption
    np.testing.assert_allclose(match.bounds, [(x1, y1, -distance), (x2, y2, -distance)], atol=0.04)
    unseen = Camera(160, 90, 120, 120, 80, 45, np.diag([1.0, -1, -1, 1]) - 0.15 * np.eye(4, k=3))
    for view, x in [("0.png", -0.3), (unseen, 0.15)]:
        drawn, truth = field.render(text, view), photograph(x)[2] == number
        assert mask_iou(drawn.mask, truth) > 0.7 and truth.flat[drawn.relevancy.argmax()]


def test_an_absent_thing_gives_nothing(field):
    assert field.query("a saxophone") == [] and not field.render("a saxophone", "1.png").mask.any()
    with pytest.raises(DeixisError, match=r"no view 'x\.png'"):
        field.render("fruit", "x.png")


def test_a_camera_that_faces_away_sees_nothing(field):
    assert not field.render("fruit", Camera(16, 9, 12, 12, 8, 4, np.eye(4))).relevancy.any()


def test_depths_that_disagree_a_little_become_one_thin_surface(scene, tmp_path):
    views = read_nerfstudio(scene).views
    for index, millimetres in enumerate([2950, 3000, 3050]):
        Image.fromarray(np.full((90, 160), millimetres, np.uint16)).save(tmp_path / f"{index}.png")
        views[index] = replace(views[index], depth_path=tmp_path / f"{index}.png")
    means = fuse_depth(views).means
    assert (means[means[:, 0].abs() < 1.5, 2] + 3).abs().max() < 0.01


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda it: it.update(embeddings=it["embeddings"][:, :3].clone()), "have 3 values, but .* gives 384; name the"),
        (lambda it: it.update(weights=it["weights"][:, :2].clone()), "does not fit the tensor weights"),
        (lambda it: it.update(means=it["means"] * np.nan), "tensor means .* damaged"),
        (lambda it: it.update(members=it["members"] + 1), "does not fit the tensor members"),
        (lambda it: it.pop("scales"), "scales is missing"),
    ],
)
def test_mismatched_features_are_refused(copy, change, cause):
    change(tensors := load((path := copy / "field-00000.safetensors").read_bytes()))
    save_file(tensors, path)
    with pytest.raises(DeixisError, match=rf"field\.json: .*{cause}"):
        LanguageField.load(copy)


@pytest.mark.parametrize("name", ["field.json", "field-00000.safetensors", "captions.jsonl"])
def test_a_field_reads_nothing_through_a_link_that_leaves_it(copy, name):
    (copy / name).symlink_to((copy / name).rename(copy.parent / name))
    with pytest.raises(DeixisError, match="leads outside"):
        LanguageField.load(copy)


def test_a_field_cannot_name_an_image_model_outside_itself(copy, tiny):
    content, tensors = json.loads((copy / "field.json").read_text()), {"image_embeddings": torch.ones(3, 32)}
    (copy / "field.json").write_text(json.dumps(content | {"image_embedder": tiny("siglip-text")}))
    save_file(tensors, copy / "field-00001.safetensors")
    with pytest.raises(DeixisError, match="lies outside"):
        LanguageField.load(copy)


def test_what_other_views_see_through_is_dropped(scene):
    views = read_nerfstudio(scene).views
    Image.fromarray(
        np.where(np.pad(np.ones((4, 4)), ((30, 56), (78, 78))), 1000, photograph(0)[1]).astype("uint16")
    ).save(scene / "ghost.png")
    views[1] = type(views[1])("1.png", views[1].camera, views[1].image_path, scene / "ghost.png")
    assert fuse_depth(views).means[:, 2].max() == pytest.approx(-1.5, abs=0.01)


@pytest.mark.parametrize("entries_at_once", [2**21, 100])
def test_sparse_blending_equals_plain_front_to_back_compositing(entries_at_once, monkeypatch):
    monkeypatch.setattr("deixis.model.field.gaussians._ENTRIES_AT_ONCE", entries_at_once)
    torch.manual_seed(0)
    means = torch.randn(40, 3) * 0.7 + torch.tensor([0, 0, 3.0])
    scene = Gaussians(means, 0.03 + 0.2 * torch.rand(40, 3), torch.randn(40, 4), torch.rand(40), torch.rand(40, 3))
    camera = Camera(24, 16, 20, 22, 11, 9, np.eye(4))
    centres, depths = camera.project(means)
    pixels = torch.cartesian_prod(torch.arange(16), torch.arange(24)).flip(1) + 0.5
    colours = scene.colours.clone().requires_grad_()
    total, clear = torch.zeros(len(pixels), 3), torch.ones(len(pixels))
    for index in depths.argsort():
        offsets = pixels - centres[index]
        alpha = scene.opacities[index] * torch.exp(
            -0.5 * (offsets @ scene.footprints(camera)[index].inverse() * offsets).sum(1)
        )
        alpha = alpha.clamp_max(0.99) * (alpha >= MIN_ALPHA)
        total, clear = total + (clear * alpha)[:, None] * colours[index], clear * (1 - alpha)
    plain, fast = (total / (1 - clear).clamp_min(0.25)[:, None]).view(16, 24, 3), Blend.of(scene, camera).draw(colours)
    torch.testing.assert_close(fast, plain, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(one.square().sum(), colours) for one in (fast, plain)), atol=1e-2, rtol=1e-3
    )


def test_projection_round_trips_through_a_lens():
    pose = np.eye(4)
    pose[:3] = np.c_[Rotation.from_rotvec([0.3, -1, 0.2]).as_matrix(), [1, 2, 3]]
    camera = Camera(200, 100, 180, 170, 95, 52, pose, (0.1, -0.05, 0.004, -0.003, 0.01))
    pixels, depths = torch.tensor([[0.0, 0], [199, 20], [95, 52]]), torch.tensor([1.0, 2, 3])
    torch.testing.assert_close(camera.project(camera.unproject(pixels, depths)), (pixels, depths), atol=1e-2, rtol=0)
    radial = Camera(200, 100, 100, 100, 0, 0, np.eye(4), (0.2, 0, 0, 0, 0))
    assert radial.project(torch.tensor([[1.0, 0, 2]]))[0].tolist() == [[pytest.approx(52.5), 0]]


def test_the_stereo_pair_agrees_with_itself(tmp_path):
    left, right = read_nerfstudio(demo.write_stereo_scene(tmp_path / "stereo"))
    camera = right.camera.reduced(320)
    drawn = Blend.of(gaussians := fuse_depth([left]), camera).draw(gaussians.colours).numpy()
    errors = [np.median(np.abs(drawn - np.array(view.image().resize(camera.size)) / 255)) for view in (right, left)]
    assert errors[0] < 0.04 and errors[0] < errors[1] / 2


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"file_path": "lost.png"}, r"lost\.png does not exist"),
        ({"transform_matrix": [[float("nan")] * 4] * 4}, "transform_matrix"),
        ({"transform_matrix": [[0] * 4] * 4}, "not a rotation"),
        ({"camera_model": "OPENCV_FISHEYE"}, "camera_model"),
    ],
)
def test_bad_frames_are_named(scene, tmp_path, change, cause):
    path = shutil.copytree(scene, tmp_path / "scene") / "transforms.json"
    content = json.loads(path.read_text())
    content["frames"][1] |= change
    path.write_text(json.dumps(content))
    with pytest.raises(DeixisError, match=f"frame 2: .*{cause}"):
        read_nerfstudio(path)
