"""Scenes in every layout, and Gaussians for those that have no depth."""

import json
import os
import re
import shutil
import sys
import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pycolmap
import pytest
import torch
from helpers import needs_cuda, picture
from panels import PANELS, build, true_masks, write_scene
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from deixis.data import demo
from deixis.data.scenes import read_scene
from deixis.model import Camera, DeixisError, LanguageField
from deixis.model.field import splatting
from deixis.model.field.fusion import fuse_depth
from deixis.model.field.gaussians import Blend
from deixis.model.field.geometry import Geometry
from deixis.model.field.ply import read_gaussians, write_gaussians
from deixis.model.field.settings import FieldSettings
from deixis.model.field.view import View
from deixis.model.field.work_folder import WorkFolder, alone

LENSES = {
    "SIMPLE_PINHOLE": [50, 31, 19],
    "PINHOLE": [50, 55, 31, 19],
    "SIMPLE_RADIAL": [50, 31, 19, 0.1],
    "RADIAL": [50, 31, 19, 0.1, -0.05],
    "OPENCV": [50, 55, 31, 19, 0.1, -0.05, 0.02, -0.03],
    "FULL_OPENCV": [50, 55, 31, 19, 0.1, -0.05, 0.02, -0.03, 0.2, 0, 0, 0],
}
POINTS = np.array([[0.4, 0.3, 2], [-0.5, -0.2, 3]])
TINY = "embedder=tiny:bert", "sam=tiny:sam2", "captioner=tiny:idefics3", "clicks_per_side=1", "min_mask_quality=0"


@pytest.fixture
def read(tmp_path):
    return lambda path, **options: read_scene(path, WorkFolder(tmp_path / "work"), **options)


def write_colmap(folder, lenses=LENSES, binary=False):
    """One picture for each lens, each of its own size, with gaps between the ids."""
    (model := folder / "sparse/0").mkdir(parents=True)
    (folder / "images").mkdir()
    cameras, images = [], []
    for number, (name, values) in enumerate(lenses.items()):
        turn = Rotation.from_rotvec([0.05, -0.03 * number, 0.3]).as_quat(scalar_first=True)
        cameras.append(f"{3 * number + 1} {name} {60 + number} 40 {' '.join(map(str, values))}\n")
        images.append(f"{5 * number + 2} {' '.join(map(str, turn))} 0.1 0 0.2 {3 * number + 1} {name}.png\n\n")
        picture(60 + number, 40).save(folder / f"images/{name}.png")
    points = [f"{number + 1} {x} {y} {z} 0 0 0 0.5\n" for number, (x, y, z) in enumerate(POINTS)]
    for name, lines in {"cameras": cameras, "images": images, "points3D": points}.items():
        (model / f"{name}.txt").write_text("".join(lines))
    reconstruction = pycolmap.Reconstruction(model)
    if binary:
        shutil.rmtree(model)
        model.mkdir()
        reconstruction.write_binary(model)
    return reconstruction


@pytest.mark.parametrize("binary", [False, True])
def test_colmap_cameras_project_as_colmap_does(read, tmp_path, binary):
    stored, scene = write_colmap(tmp_path / "scene", binary=binary), read(tmp_path / "scene")
    assert len(scene.views) == len(LENSES) and sorted(scene.points.tolist()) == sorted(np.float32(POINTS).tolist())
    for view in scene:
        theirs = [stored.find_image_with_name(view.name).project_point(point) for point in POINTS]
        np.testing.assert_allclose(view.camera.project(torch.from_numpy(POINTS))[0], theirs, atol=1e-6)
        assert view.image().size == view.camera.size


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_camera_follows_its_photograph_through_exif_and_a_change_of_size_and_name(read, tmp_path, orientation):
    stored = write_colmap(tmp_path / "scene", {"OPENCV": LENSES["OPENCV"]})
    x, y = (2 * stored.find_image_with_name("OPENCV.png").project_point(POINTS[0])).astype(int)
    photo, exif = Image.new("RGB", (120, 80)), Image.Exif()
    photo.putpixel((x, y), (255, 255, 255))
    exif[ExifTags.Base.Orientation] = orientation
    (tmp_path / "larger").mkdir()
    photo.save(tmp_path / "larger/opencv.PNG", exif=exif)
    (view,) = read(tmp_path / "scene", images=str(tmp_path / "larger"))
    assert view.image().getpixel(tuple(view.camera.project(torch.from_numpy(POINTS))[0][0].int().tolist()))[0] == 255


def test_undistorting_moves_a_spot_to_where_a_pinhole_sees_it(tmp_path):
    camera = Camera(120, 80, 70, 70, 60, 40, np.eye(4), (0.3, 0, 0.02, 0, 0))
    point, photo = camera.unproject(torch.tensor([[110.5, 70.5]]), torch.ones(1)), Image.new("RGB", camera.size)
    photo.putpixel((110, 70), (255, 255, 255))
    photo.save(tmp_path / "spot.png")
    plain, colours = View("spot", camera, tmp_path / "spot.png", None).undistorted(320)
    brightest = np.unravel_index(colours[..., 0].argmax(), (80, 120))[::-1]
    np.testing.assert_allclose(np.add(brightest, 0.5), plain.project(point)[0][0], atol=0.7)
    assert brightest[0] < 106


def rewrite(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    "binary, spoil, cause",
    [
        (True, lambda at: os.truncate(at / "sparse/0/images.bin", 130), r"images\.bin: the file is cut short"),
        (True, lambda at: (at / "sparse/0/points3D.bin").write_bytes(b"\xff" * 99), r"points3D\.bin: the file is cut"),
        (True, lambda at: os.truncate(at / "sparse/0/cameras.bin", 70), r"cameras\.bin: the file is cut short"),
        (True, lambda at: (at / "sparse/0/points3D.bin").unlink(), "not a sound COLMAP model"),
        (False, lambda at: rewrite(at / "sparse/0/cameras.txt", "50", "wide"), "not a sound COLMAP model"),
        (False, lambda at: rewrite(at / "sparse/0/cameras.txt", "50", "-50"), "SIMPLE_PINHOLE.png: .*focal length"),
        (False, lambda at: rewrite(at / "sparse/0/cameras.txt", " OPENCV", " OPENCV_FISHEYE"), "image_undistorter"),
        (False, lambda at: (at / "images/RADIAL.png").unlink(), r"image RADIAL\.png: it is not in"),
        (False, lambda at: picture(9, 40).save(at / "images/RADIAL.png"), "but its camera is"),
        (False, lambda at: [shutil.rmtree(one) for one in at.iterdir()], "not a scene"),
    ],
)
def test_a_bad_colmap_scene_is_named(read, tmp_path, binary, spoil, cause):
    write_colmap(tmp_path / "scene", binary=binary)
    spoil(tmp_path / "scene")
    with pytest.raises(DeixisError, match=cause):
        read(tmp_path / "scene")


def test_photographs_that_share_nothing_cannot_be_posed(read, tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(3):
        picture(seed=seed).save(tmp_path / f"photos/{seed}.png")
    with pytest.raises(DeixisError, match="could not pose these 3 photographs"):
        read(tmp_path / "photos")


def test_a_trained_splat_comes_with_its_cameras(read, tmp_path):
    views = read(write_scene(tmp_path)).views
    gaussians, output = fuse_depth(views), tmp_path / "output"
    write_gaussians(output / "point_cloud/iteration_7000/point_cloud.ply", gaussians[torch.arange(5)], {})
    write_gaussians(ply := output / "point_cloud/iteration_30000/point_cloud.ply", gaussians, {})
    with pytest.raises(DeixisError, match=r"no cameras\.json comes with it"):
        read(output)
    turned = np.eye(4)
    turned[:3] = np.c_[Rotation.from_rotvec([0.2, 0.5, 0]).as_matrix(), [1, 2, 3]]
    poses = [turned @ view.camera.pose for view in views]
    lens = {"width": 320, "height": 180, "fx": 240, "fy": 240}
    entries = [
        {"img_name": str(at), "position": pose[:3, 3].tolist(), "rotation": pose[:3, :3].tolist(), **lens}
        for at, pose in enumerate(poses)
    ]
    (output / "cameras.json").write_text(json.dumps(entries))
    for given in (output, ply):
        scene = read(given, images=str(tmp_path))
        assert scene.splat == ply and [view.camera.fx for view in scene] == [120] * 3
        np.testing.assert_allclose([view.camera.pose for view in scene], poses, atol=1e-9)
    geometry = Geometry(read(tmp_path, splat=str(output)), FieldSettings(), WorkFolder(tmp_path / "work"))
    assert geometry.method == "splat" and torch.equal(geometry.gaussians.means, gaussians.means)


@pytest.mark.parametrize(
    "content, cause",
    [
        ("hello", "not a trained 3DGS ply"),
        ("ply\nformat ascii 1.0\nelement vertex 1\nproperty float x\nend_header\n1\n", "no property y"),
        ("ply\nformat binary_little_endian 1.0\nelement vertex 99\nproperty float x\nend_header\n", "end-of-file"),
    ],
)
def test_a_bad_ply_is_named(tmp_path, content, cause):
    (tmp_path / "bad.ply").write_text(content)
    with pytest.raises(DeixisError, match=rf"bad\.ply: .*{cause}"):
        read_gaussians(tmp_path / "bad.ply")


def test_stereo_finds_the_measured_depth_from_poses_alone(read, tmp_path):
    scene = read(demo.write_stereo_scene(tmp_path / "stereo"))
    blind = replace(scene, views=[replace(view, depth_path=None) for view in scene])
    geometry = Geometry(blind, FieldSettings(geometry="stereo"), WorkFolder(tmp_path / "work"))
    geometry.make(alone)
    camera, means = scene.views[0].camera.reduced(320), geometry.gaussians.means
    drawn = Blend.of(geometry.gaussians, camera).draw(camera.to_camera(means)[:, 2:])[..., 0]
    measured = scene.views[0].depth(camera.size)
    assert ((drawn / measured - 1).abs() < 0.04)[measured > 0].float().mean() > 0.7

    still = replace(blind, views=[replace(view, camera=scene.views[0].camera) for view in blind])
    with pytest.raises(DeixisError, match="from different places"):
        Geometry(still, FieldSettings(geometry="stereo"), WorkFolder(tmp_path / "work")).make(alone)


def plain_rasterization(means, quats, scales, opacities, colors, viewmats, Ks, width, height, packed):
    """Round Gaussians, composited densely. It gives what gsplat's gives when not packed."""
    local = (means @ viewmats[0, :3, :3].T + viewmats[0, :3, 3]) @ Ks[0].T
    centres, sigmas = (local[:, :2] / local[:, 2:])[None], scales.mean(1) * Ks[0, 0, 0] / local[:, 2]
    pixels, order = torch.ones(height, width).nonzero().flip(1) + 0.5, local[:, 2].argsort()
    distances = (pixels[:, None] - centres).square().sum(2)
    alphas = (opacities * torch.exp(-0.5 * distances / (sigmas**2 + 0.3)))[:, order].clamp_max(0.99)
    weights = (alphas * (1 - alphas).cumprod(1) / (1 - alphas)).view(1, height, width, -1)
    info = {"means2d": centres, "radii": torch.ones(1, len(means), 2), "gaussian_ids": None, "n_cameras": 1}
    return weights @ colors[order], weights.sum(3, keepdim=True), info | {"width": width, "height": height}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_fitting_with_gsplat_learns_the_photographs_and_grows(read, tmp_path, monkeypatch, device):
    gsplat = pytest.importorskip("gsplat")
    if device == "cpu":
        monkeypatch.setattr(gsplat, "rasterization", plain_rasterization)
    monkeypatch.setattr(splatting, "_SIDE", 32)
    views = read(write_scene(tmp_path)).views
    points = fuse_depth(views).means[::150]
    fitted = splatting.fit_gaussians(views, points, 220, torch.device(device))
    camera, wanted = views[1].undistorted(32)
    error = np.abs(255 * Blend.of(fitted, camera).draw(fitted.colours).numpy() - wanted).mean()
    assert len(fitted) > len(points) and error < 0.7 * np.abs(wanted - wanted.mean((0, 1))).mean()


def test_memory_barely_grows_from_100_to_1000_views(tmp_path, monkeypatch):
    monkeypatch.setattr("deixis.model.field.fusion._MAX_VIEWS", 4)
    content, peaks = json.loads((write_scene(tmp_path) / "transforms.json").read_text()), []
    for count in (100, 1000):
        frames = [content["frames"][at % 3] | {"file_path": f"view-{at}.png"} for at in range(count)]
        for at in range(len(peaks) * 100, count):
            os.link(tmp_path / f"{at % 3}.png", tmp_path / f"view-{at}.png")
        (tmp_path / "transforms.json").write_text(json.dumps(content | {"frames": frames}))
        opened, image = [], View.image
        with monkeypatch.context() as patch:
            patch.setattr(View, "image", lambda view: opened.append(view.name) or image(view))  # noqa: B023
            tracemalloc.start()
            field = build(tmp_path, tmp_path / f"work-{count}", key_views=2)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        # Pillow's and torch's memory is not traced, but it can grow only with the photographs that are decoded.
        assert len(field.cameras) == count and len(field.regions) == len(PANELS) and len(set(opened)) <= 6
    assert (peaks[1] - peaks[0]) / 900 < 160 * 90 * 3 / 10


def test_a_hundred_views_build_in_seconds_with_progress(tmp_path, capsys):
    content = json.loads((write_scene(tmp_path) / "transforms.json").read_text())
    frames = [content["frames"][at % 3] | {"file_path": f"view-{at}.png"} for at in range(100)]
    for at in range(100):
        os.link(tmp_path / f"{at % 3}.png", tmp_path / f"view-{at}.png")
    (tmp_path / "transforms.json").write_text(json.dumps(content | {"frames": frames}))
    masked, began = [], time.process_time()
    build(tmp_path, tmp_path / "work", lambda view: masked.append(view) or true_masks(view))
    assert time.process_time() - began < 60 and len(masked) <= FieldSettings().key_views
    assert re.search("field masks: 100%.*field captions: 100%", capsys.readouterr().err, re.DOTALL)


def test_a_missing_dependency_is_named(command, tmp_path, monkeypatch):
    write_colmap(tmp_path / "scene")
    monkeypatch.delitem(sys.modules, "deixis.data.colmap", raising=False)
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    assert re.search(r"pycolmap is missing.*deixis\[field\]", command("field", "build", "scene", "--out", "field"))


def test_real_scenes_are_read(read, real_data):
    garden, king = read(real_data / "scenes/garden"), read(real_data / "scenes/king")
    assert (len(garden.views), len(garden.points), len(king.views), len(king.points)) == (185, 27_046, 23, 1443)
    splat = read_gaussians(next(real_data.glob("scenes/splat/*/*/*.ply")))
    assert len(splat) == 9080 and torch.allclose(splat.rotations.norm(dim=1), torch.ones(1))


def test_a_real_scene_whose_pictures_differ_in_size_needs_no_gpu_or_compiler(command, real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "gsplat", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    settings = "stereo_views=3", "key_views=2", "captions_per_region=1", "prompts=prompts.jsonl"
    (tmp_path / "prompts.jsonl").write_text('{"text": "What?"}')
    assert command("field", "build", real_data / "scenes/king", "--out", "king", *TINY, *settings)["regions"]
    field = LanguageField.load("king")
    by_size = {camera.size: name for name, camera in field.cameras.items()}
    assert len(by_size) > 1
    for size, name in list(by_size.items())[:3]:
        drawn = field.render("a crown", name)
        assert drawn.relevancy.shape == size[::-1] and np.array(drawn.image).any()


@pytest.mark.slow
def test_a_folder_of_photographs_gets_the_poses_that_came_with_them(read, real_data, tmp_path):
    known = read(real_data / "scenes/garden").views[:6]
    (tmp_path / "photos").mkdir()
    for view in known:
        shutil.copy(view.image_path, tmp_path / "photos")
    posed = read(tmp_path / "photos").views
    # Distances between cameras are the same in any frame, up to its scale.
    found, true = (torch.pdist(torch.tensor(np.array([v.camera.pose[:3, 3] for v in some]))) for some in (posed, known))
    torch.testing.assert_close(found / found.mean(), true / true.mean(), atol=0.05, rtol=0)
