"""The figures of docs/field.md, measured again."""

import json
import re
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, shell
from panels import embedder
from PIL import Image

from deixis.model import Camera, LanguageField
from deixis.model.field.building import FieldBuild, Looker, Masker
from deixis.model.field.calibration_texts import CAPTIONS_AND_QUERIES
from deixis.model.field.gaussians import Gaussians
from deixis.model.field.ply import write_gaussians
from deixis.model.field.scene import Scene
from deixis.model.field.settings import FieldSettings
from deixis.model.field.view import View
from deixis.model.field.work_folder import WorkFolder

pytestmark = pytest.mark.slow
THINGS = [caption for caption, _, _ in CAPTIONS_AND_QUERIES]
TOLERANCE = 0.1  # another processor rounds otherwise, and so finds other masks


def published(scene):
    """By channel, the numbers in its row of the table."""
    rows = re.findall(rf"^\| `{scene}` \| (captions|image|fused) \|(.*)", (ROOT / "docs/field.md").read_text(), re.M)
    return {channel: [float(number) for number in re.findall(r"[\d.]+", cells)] for channel, cells in rows}


@pytest.mark.parametrize("scene", ["shelf", "kitchen", "garden"])
def test_the_published_scores_come_out_of_the_default_build(command, real_data, cache, scene):
    folder, wanted = real_data / "scenes" / scene, published(scene)
    command("field", "build", folder, "--out", "field", "--work", cache.mkdir(f"field-{scene}"))
    labels = ("--data", folder) if scene == "shelf" else ()
    assert wanted
    for channel, row in wanted.items():
        result = command("eval", "lerf-ovs", "--field", "field", "--queries", scene, "--channel", channel, *labels)
        names = ("miou", "miou_3d", "peak_on_object") if labels else ("peak_on_object", "found")
        scores = [split[name] for name in names for split in (result, result["splits"]["long"])]
        assert scores + ([] if labels else [result["absent_empty"]]) == pytest.approx(row, abs=TOLERANCE), channel


def measure_large_scene(folder):
    """A wall of 3 million Gaussians. Each of 20 views shows its own part, as 100 tiles."""
    count, folder = 3_000_000, Path(folder)
    means = torch.rand(count, 3) * torch.tensor([5, 4, 0]) + torch.tensor([0, 0, 1])
    wall = torch.full([count, 3], 2e-3), torch.eye(4)[0].repeat(count, 1), torch.full([count], 0.9), means / 5
    write_gaussians(folder / "wall.ply", Gaussians(means, *wall), {})
    Image.new("RGB", (640, 640)).save(folder / "blank.png")
    views = []
    for x, y in np.ndindex(5, 4):
        pose = np.eye(4)
        pose[:2, 3] = -x - 0.5, -y - 0.5
        views.append(View(f"{x}-{y}", Camera(640, 640, 640, 640, 320, 320, pose), folder / "blank.png", None))
    tiles = Masker("tiles", lambda _: torch.eye(100).view(100, 10, 10).kron(torch.ones(1, 4, 4)) - 0.5)
    names = Looker(
        "names", lambda view, masks: [[f"{THINGS[at % len(THINGS)]} in {view.name}"] for at in range(len(masks))]
    )
    scene, began = Scene(views, splat=folder / "wall.ply"), time.process_time()
    steps = FieldBuild(scene, FieldSettings(key_views=20), tiles, WorkFolder(folder / "work"))
    steps.prepare(names)
    steps.field(embedder(), names).save(folder / "field")
    seconds, field = {"build": time.process_time() - began}, LanguageField.load(folder / "field")
    field.query("anything")
    for name, work in {"query": lambda: field.query("trumpet"), "render": lambda: field.render("a", "2-2")}.items():
        began = time.process_time()
        work()
        seconds[name] = time.process_time() - began
    stored = sum(path.stat().st_size for path in (folder / "field").iterdir())
    return {
        "regions": len(field.regions),
        "megabytes": (stored - sum(part.nbytes for part in vars(field.gaussians).values())) / 1e6,
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "cpu_seconds": seconds,
    }


def test_three_million_gaussians_and_two_thousand_regions_fit(tmp_path):
    result = json.loads(shell(f"{sys.executable} {__file__} {tmp_path}", timeout=3000).stdout)
    print(result)
    assert result["regions"] == 2000 and result["megabytes"] < 100 and result["peak_gib"] < 6


if __name__ == "__main__":  # a process of its own, so that the peak of memory is this scene's
    print(json.dumps(measure_large_scene(sys.argv[1])))
