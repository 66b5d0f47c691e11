"""Stage 5 inside a run, with its views shared among the ranks."""

from collections.abc import Callable, Sequence
from pathlib import Path

from deixis.data.scenes import read_scene
from deixis.model.errors import DeixisError
from deixis.model.field.scene import Scene
from deixis.model.field.settings import DEFAULT_EMBEDDER
from deixis.model.field.work_folder import WorkFolder, alone, digest
from deixis.model.files import hash_files
from deixis.train import ranks
from deixis.train.field_job import build_and_save_field
from deixis.train.recipe import Recipe
from deixis.train.run_folder import RunFolder

# All that releases 0.1 and 0.2 recorded, with the defaults that they had.
_EARLIER = {
    "embedder": DEFAULT_EMBEDDER,
    "key_views": 6,
    "clicks_per_side": 12,
    "min_mask_quality": 0.75,
    "captions_per_region": 3,
}


def open_scene(path: Path, recipe: Recipe, run: RunFolder) -> Scene:
    return read_scene(path, WorkFolder.beside(run.field), recipe.field.images, recipe.field.splat)


def run_field_stage(
    path: Path, recipe: Recipe, run: RunFolder, model: Path | None, model_hash: Callable[[], str | None]
) -> None:
    """For all ranks to call."""
    field, scene = recipe.field, ranks.on_first(lambda: open_scene(path, recipe, run))

    def is_finished() -> bool:
        settings = {
            "scene": hash_files(file for view in scene for file in (view.image_path, view.depth_path) if file),
            "starting_weights": model_hash(),
        }
        is_earlier = run.field.exists() and "cameras" not in run.settings("field")
        given = field.model_dump(mode="json", exclude={"scene"}, exclude_unset=is_earlier)
        cameras = {} if is_earlier else {"cameras": digest([view.camera.to_json() for view in scene])}
        run.hold_to("field", settings | cameras | {"field": _EARLIER | given}, has_progress=run.field.exists())
        return run.field.exists()

    if not ranks.on_first(is_finished):
        build_and_save_field(scene, model, field, run.field, recipe.engine.precision, share=across_ranks)


def across_ranks(title: str, jobs: Sequence[Callable[[], object]]) -> None:
    """Each rank does its share. If one meets a user's mistake, all stop."""
    if len(jobs) == 1:
        return ranks.on_first(lambda: alone(title, jobs))
    mistake = None
    try:
        alone(title, jobs[ranks.rank() :: ranks.count()], quiet=not ranks.is_first())
    except DeixisError as error:
        mistake = str(error)
    if first := next(filter(None, ranks.gather(mistake)), None):
        ranks.fail(first)
