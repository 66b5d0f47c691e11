"""A field's whole build, beside captioning every mask of every view."""

from typing import Any

import numpy as np

from deixis.data import demo
from deixis.data.scenes import read_scene
from deixis.model import LanguageField
from deixis.model.config import ModelConfig
from deixis.model.errors import DeixisError
from deixis.model.field.settings import FieldSettings
from deixis.model.field.view import spread_views
from deixis.model.field.work_folder import WorkFolder
from deixis.model.nets.sam import to_mask
from deixis.scripts.bench.setup import Setup, free_memory, timed
from deixis.train.field_job import build_and_save_field
from deixis.train.field_models import FieldModels

_SAMPLED_MASKS = 8
_QUERIES = ("a cup", "something to read", "a small red thing", "a place to sit down", "a box made of cardboard")


def bench_field(setup: Setup) -> dict[str, Any]:
    """Deixis builds from nothing. The baselines would take an hour, so they are timed on one view and multiplied.

    `baseline` is the crop method, and `same_captioner` the build's own. With a `backbone`, all use the crop method.
    """
    work, out = WorkFolder(setup.folder / "work"), setup.folder / "field"
    scene = read_scene(setup.data or demo.write_stereo_scene(setup.folder / "stereo"), work)
    settings = FieldSettings(sam=setup.sam, captioner=setup.backbone)
    seconds, counts = timed(lambda: build_and_save_field(scene, None, settings, out, setup.precision, work), 1)
    ours = {"seconds": seconds, **_time_answers(LanguageField.load(out))}
    free_memory()

    view, views = spread_views(scene.views, 1)[0], len(scene.views)
    by_crops = settings.model_copy(update={"captioner": setup.backbone or ModelConfig().backbone})
    own, plain = (
        FieldModels(None, one, WorkFolder(setup.folder / name), setup.folder, setup.precision)
        for name, one in (("own", settings), ("plain", by_crops))
    )
    own.masker.run(view)
    masking, logits = timed(lambda: own.masker.run(view), 1)
    masks = [mask for one in logits if (mask := to_mask(one, view.camera.size)).any()]
    if not masks:
        raise DeixisError(f"{view.image_path}: SAM found nothing in it")
    sample = [masks[at] for at in np.random.default_rng(0).permutation(len(masks))[: setup.regions or _SAMPLED_MASKS]]

    def every_view(models: FieldModels, some: list[np.ndarray]) -> float:
        captioner = models.captioner
        assert captioner
        other = next((one for one in scene if one is not view), view)
        captioner.run(other, [np.ones(other.camera.size[::-1], bool)])  # loads the model, and encodes another image
        return views * (masking + timed(lambda: captioner.run(view, some), 1)[0] * len(masks) / len(some))

    baseline = every_view(plain, sample)
    same = baseline if setup.backbone else every_view(own, masks)
    return {
        "ratio": baseline / seconds,
        "ratio_same_captioner": same / seconds,
        "deixis": ours,
        "baseline": {"seconds": baseline, "same_captioner_seconds": same},
        "workload": counts | {"masks_per_view": len(masks), "timed_crops": len(sample)},
    }


def _time_answers(field: LanguageField) -> dict[str, float]:
    """Medians. Each query is new, and each view another than the last."""
    texts, names = iter(_QUERIES), iter(list(field.cameras) * len(_QUERIES))
    field.query("anything")
    return {
        "query_seconds": timed(lambda: field.query(next(texts)), len(_QUERIES))[0],
        "render_seconds": timed(lambda: field.render(_QUERIES[-1], next(names)), len(_QUERIES))[0],
    }
