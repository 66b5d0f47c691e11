"""A scene of flat panels, whose depth, masks and captions are known."""

import json
from functools import cache

import numpy as np
import torch
from PIL import Image

from deixis.data.nerfstudio import read_nerfstudio
from deixis.model.field.building import FieldBuild, Looker, Masker
from deixis.model.field.embedder import TextEmbedder
from deixis.model.field.settings import FieldSettings
from deixis.model.field.work_folder import WorkFolder

# Flat panels that face the cameras, far to near: caption, colour, x range, y range (up), distance.
PANELS = [
    ("a brick wall", (90, 90, 90), (-9, 9), (-9, 9), 3.0),
    ("a red apple", (255, 0, 0), (-0.6, -0.2), (0.1, 0.4), 2.0),
    ("a blue bicycle", (0, 0, 255), (0.1, 0.5), (-0.4, -0.1), 1.5),
]


def photograph(x):
    """Colour, depth in millimetres and panel numbers, as a nerfstudio camera at (x, 0, 0) sees them."""
    rows, columns = np.mgrid[:90, :160] + 0.5
    which = np.zeros((90, 160), int)
    for number, (_, _, (x1, x2), (y1, y2), distance) in enumerate(PANELS):
        across, up = x + (columns - 80) / 120 * distance, (45 - rows) / 120 * distance
        which[(x1 < across) & (across < x2) & (y1 < up) & (up < y2)] = number
    return (
        np.uint8([panel[1] for panel in PANELS])[which],
        np.uint16([1000 * panel[4] for panel in PANELS])[which],
        which,
    )


def write_scene(folder):
    frames = []
    for index, x in enumerate([-0.3, 0, 0.3]):
        colour, depth, _ = photograph(x)
        Image.fromarray(colour).save(folder / f"{index}.png")
        Image.fromarray(depth).save(folder / f"{index}-depth.png")
        pose = np.eye(4) + x * np.eye(4, k=3)
        frames.append(
            {"file_path": f"{index}.png", "depth_file_path": f"{index}-depth.png", "transform_matrix": pose.tolist()}
        )
    camera = {"w": 160, "h": 90, "fl_x": 120, "fl_y": 120, "cx": 80, "cy": 45}
    (folder / "transforms.json").write_text(json.dumps(camera | {"frames": frames}))
    return folder


def true_masks(view):
    colours = np.array(view.image())
    return torch.stack([torch.from_numpy((colours == panel[1]).all(2)) * 2.0 - 1 for panel in PANELS])


def true_captions(view, masks):
    names = {panel[1]: panel[0] for panel in PANELS}
    return [[names[tuple(np.array(view.image())[mask][0])]] for mask in masks]


@cache
def embedder():
    return TextEmbedder(FieldSettings().embedder)


def build(scene, work, masks=true_masks, captions=true_captions, **settings):
    """With true masks and captions in place of the models', and the real text embedder."""
    steps = FieldBuild(read_nerfstudio(scene), FieldSettings(**settings), Masker("true", masks), WorkFolder(work))
    steps.prepare(captioner := Looker("true", captions))
    return steps.field(embedder(), captioner)


def write_field(scene, folder, **settings):
    build(scene, WorkFolder.beside(folder).path, **settings).save(folder)
    return folder
