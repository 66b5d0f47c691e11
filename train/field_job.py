"""Stage 5's work, shared by its entry file and `deixis field build`."""

import tempfile
from pathlib import Path

from deixis.data.synthesis.region_crops import RegionCrops
from deixis.model.config import Precision
from deixis.model.field.building import FieldBuild
from deixis.model.field.embedder import TextEmbedder
from deixis.model.field.scene import Scene
from deixis.model.field.settings import FieldSettings
from deixis.model.field.work_folder import Share, WorkFolder, alone
from deixis.model.files import atomic_folder, require_free
from deixis.train.field_models import FieldModels


def build_and_save_field(
    scene: Scene,
    model: Path | str | None,
    settings: FieldSettings,
    out: Path,
    precision: Precision = "auto",
    work: WorkFolder | None = None,
    share: Share = alone,
) -> dict[str, int]:
    """Gives the field's counts, on the rank that saved it."""
    require_free(out)
    work, counts = work or WorkFolder.beside(out), dict[str, int]()
    with tempfile.TemporaryDirectory() as scratch:
        models = FieldModels(model, settings, work, Path(scratch), precision)
        build = FieldBuild(scene, settings, models.masker, work, share)
        build.prepare(models.captioner, models.looks)

        def save() -> None:
            image = (models.looks, models.image_embedder) if models.looks else None
            field = build.field(TextEmbedder(models.embedder), models.captioner, image)
            field.save(out)
            counts.update(views=len(field.cameras), gaussians=len(field.gaussians), regions=len(field.regions))

        share("field", [save])
    return counts


def export_questions(scene: Scene, settings: FieldSettings, out: Path, work: WorkFolder) -> dict[str, int]:
    """Write the crop method's crops and `questions.jsonl`, for a model elsewhere to answer."""
    require_free(out)
    with tempfile.TemporaryDirectory() as scratch:
        models = FieldModels(None, settings, work, Path(scratch), exporting=True)
        build = FieldBuild(scene, settings, models.masker, work)
        build.prepare()
    with atomic_folder(out) as draft:
        crops = RegionCrops(draft, models.questions)
        for view, chosen in build.best_views:
            crops.add(view, build.masks(view, chosen))
        return {"questions": crops.write_questions()}
