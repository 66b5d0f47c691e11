"""`deixis eval lerf-ovs`."""

import json

import numpy as np
import pytest
from panels import PANELS, photograph, write_field, write_scene
from scipy import ndimage

from deixis.eval.field import protocol
from deixis.eval.field.labels import read_questions
from deixis.model.field.calibration_texts import CAPTIONS_AND_QUERIES


def plain_blur(level):
    padded = np.pad(level.astype(float), (15, 14), "reflect")
    return np.lib.stride_tricks.sliding_window_view(padded, (30, 30)).mean((2, 3))


def plain_segment(maps):
    level = max(((one + plain_blur(one)) / 2 for one in maps), key=np.max)
    kept, (height, width) = level > level.min() + 0.7 * np.ptp(level), level.shape
    windows = (kept[:-1, :-1][max(y - 3, 0) : y + 4, max(x - 3, 0) : x + 4] for y, x in np.ndindex(height, width))
    return np.reshape([window.mean() > 0.5 for window in windows], level.shape)


@pytest.mark.parametrize("seed", range(3))
def test_the_2d_protocol_equals_its_plain_statement(seed):
    noise = np.random.default_rng(seed).random((3, 40, 52))
    maps = (ndimage.gaussian_filter(noise, (0, 1, 1)) + np.linspace(0, 0.7, 52)).astype(np.float32)
    blurred = protocol.blur(maps)
    np.testing.assert_allclose(blurred, [plain_blur(one) for one in maps], atol=1e-5)
    assert (mask := protocol.segment(maps, blurred))[:, -1].any() and np.array_equal(mask, plain_segment(maps))


def test_a_peak_on_a_boxs_edge_is_a_hit_and_only_the_highest_level_counts():
    blurred = np.zeros((2, 20, 30))
    blurred[0, 1, 1], blurred[1, 5, 12] = 0.8, 0.9
    hits = [protocol.peaks_in_boxes(blurred, np.array([box])).any() for box in ([12, 5, 3, 0], [0, 0, 11.9, 9])]
    assert hits == [True, False]


def box_label(name, x1, y1, x2, y2):
    return {"category": name, "bbox": [x1, y1, x2, y2], "segmentation": [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]}


def write_labels(path, objects, size=(160, 90)):
    path.parent.mkdir(exist_ok=True)
    info = {"name": f"{path.stem}.jpg", "width": size[0], "height": size[1]}
    path.write_text(json.dumps({"info": info, "objects": objects}))


def test_another_methods_maps_get_the_mean_over_pairs(command, tmp_path):
    cups = [box_label("cup/mug", 10.9, 10.9, 49.9, 49.9), box_label("cup/mug", 100, 10, 139, 49)]
    write_labels(tmp_path / "labels/a.json", [*cups, box_label("pen", 0, 0, 9, 9)])
    write_labels(tmp_path / "labels/b.json", cups[:1])
    one_cup = np.zeros((90, 160), np.float32)
    one_cup[10:50, 10:50] = 0.3
    for name, content in {"a/cup%2Fmug": one_cup, "a/pen": 0 * one_cup, "b/cup%2Fmug": one_cup}.items():
        (tmp_path / "maps" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"maps/{name}.npy", content)
    arguments = "eval", "lerf-ovs", "--data", "labels", "--maps", "maps"
    result, kept = command(*arguments), plain_segment([one_cup]).sum() / 1600
    assert result["miou"] == pytest.approx((kept / 2 + 0 + kept) / 3) and kept > 0.8
    # The flat map passes the published test, as every pixel is a peak.
    assert (result["localisation"], result["peak_on_object"], result["found"]) == (1, 2 / 3, 0)

    path = tmp_path / "maps/a/pen.npy"
    for content, cause in [(one_cup.T, "its shape is"), (one_cup * np.nan, "finite"), ([{}], "not an array of")]:
        np.save(path, content)
        assert "pen.npy" in (message := command(*arguments)) and cause in message
    path.unlink()
    assert "pen.npy: No such file" in command(*arguments)


def test_a_field_is_scored_on_held_out_views_and_long_and_absent_queries(command, tmp_path):
    write_field(write_scene(tmp_path), tmp_path / "field", hold_out="1")
    for index, x in enumerate([-0.3, 0, 0.3]):
        spots = [np.argwhere(photograph(x)[2] == number)[:, ::-1] * 2 for number in (1, 2)]
        objects = [
            box_label(PANELS[at][0], *s.min(0).tolist(), *(s.max(0) + 1).tolist()) for at, s in enumerate(spots, 1)
        ]
        write_labels(tmp_path / f"label/{index}.json", objects, (320, 180))
    queries = {"present": [{"name": "a red apple", "long": "a round red fruit"}], "absent": ["a saxophone", "a bike"]}
    (tmp_path / "queries.json").write_text(json.dumps(queries))
    arguments = "eval", "lerf-ovs", "--data", ".", "--queries", "queries.json"
    result = command(*arguments, "--field", "field", "--write-maps", "maps")
    assert min(result["miou"], result["miou_3d"], result["mask_iou"], result["splits"]["held_out"]["miou"]) > 0.65
    assert (result["peak_on_object"], result["found"], result["absent_empty"]) == (1, 1, 0.5)
    assert {name: one["counts"]["miou"] for name, one in result["splits"].items()} == {
        "long": 3,
        "held_out": 2,
        "seen": 4,
    }

    again = command(*arguments, "--maps", "maps")
    assert all(again[name] == result[name] for name in ("miou", "localisation", "miou_3d", "absent_empty"))
    write_labels(tmp_path / "label/lost.json", objects)
    assert "no view 'lost.jpg'" in command(*arguments, "--field", "field")
    assert "give either" in command(*arguments)


@pytest.mark.parametrize("scene", ["kitchen", "garden"])
def test_the_shipped_queries_are_whole_and_unlike_the_calibration_texts(scene):
    questions = read_questions(None, scene)
    short, long = ({one.text for one in questions.targets if one.is_long == kind} for kind in (False, True))
    assert (len(short), len(long), len(set(questions.absent) - short)) == (20, 20, 20) and questions.model_labelled
    for one in questions.targets:
        assert all(0 <= x1 < x2 <= one.size[0] and 0 <= y1 < y2 <= one.size[1] for x1, y1, x2, y2 in one.boxes)
    assert not {*short, *long, *questions.absent} & {text for row in CAPTIONS_AND_QUERIES for text in row}


def test_each_real_label_has_a_paraphrase(real_data):
    targets = read_questions(real_data / "scenes/shelf", "shelf").targets
    assert [sum(one.is_long == kind for one in targets) for kind in (False, True)] == [60, 60]
