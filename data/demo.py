"""The quick start's data, made from photographs that scikit-image ships. Its labels are model-labelled."""

import shutil
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

from deixis.model.files import atomic_folder, read_json, write_json

PHOTOGRAPHS, STEREO_SCENE = "demo:photographs", "demo:stereo"

# The calibration that scikit-image gives for its stereo pair, in pixels and metres.
_FOCAL, _CENTRE_X, _CENTRE_Y, _CENTRE_SHIFT, _BASELINE = 994.978, 311.193, 254.877, 31.086, 0.193001


def write_photographs(folder: Path) -> Path:
    """A data folder with COCO files for training and validation, and LLaVA conversations."""
    if not folder.exists():
        labels = read_json(Path(__file__).with_name("demo_labels.json"))
        with atomic_folder(folder) as draft:
            for name, content in labels["files"].items():
                write_json(draft / name, content)
                for image in content["images"] if isinstance(content, dict) else []:
                    shutil.copyfile(Path(skimage.data.data_dir) / image["file_name"], draft / image["file_name"])
    return folder


def write_stereo_scene(folder: Path) -> Path:
    """The motorcycle pair as a nerfstudio scene. Depth comes from its measured disparity."""
    if folder.exists():
        return folder
    left, right, disparity = skimage.data.stereo_motorcycle()
    height, width = disparity.shape
    left_depth = np.nan_to_num(1000 * _FOCAL * _BASELINE / (disparity + _CENTRE_SHIFT)).astype(np.uint16)
    rows, columns = np.nonzero(left_depth)
    shifted = np.rint(columns - disparity[rows, columns]).astype(int)
    inside = shifted >= 0
    nearest = np.full((height, width), np.inf)
    np.minimum.at(nearest, (rows[inside], shifted[inside]), left_depth[rows, columns][inside])
    right_depth = np.nan_to_num(nearest, posinf=0).astype(np.uint16)

    with atomic_folder(folder) as draft:
        frames = []
        for side, (name, colour, depth) in enumerate([("left", left, left_depth), ("right", right, right_depth)]):
            Image.fromarray(colour).save(draft / f"{name}.png")
            Image.fromarray(depth).save(draft / f"{name}_depth.png")
            pose = np.eye(4)
            pose[0, 3] = side * _BASELINE
            frames.append(
                {
                    "file_path": f"{name}.png",
                    "depth_file_path": f"{name}_depth.png",
                    "cx": _CENTRE_X + side * _CENTRE_SHIFT,
                    "transform_matrix": pose.tolist(),
                }
            )
        shared = {"w": width, "h": height, "fl_x": _FOCAL, "fl_y": _FOCAL, "cy": _CENTRE_Y}
        write_json(draft / "transforms.json", {**shared, "frames": frames})
    return folder
