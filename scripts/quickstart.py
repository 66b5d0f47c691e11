"""The main job from end to end, on scikit-image's photographs."""

import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from deixis.data import demo
from deixis.data.nerfstudio import read_nerfstudio
from deixis.data.records import Record
from deixis.data.sources import read_records
from deixis.eval.metrics import MEANINGS
from deixis.eval.scoring import score_record, summarise
from deixis.model import GroundedModel, LanguageField
from deixis.model.conversation import CAPTION_PROMPTS
from deixis.model.drawing import draw_groundings, draw_heat
from deixis.model.errors import DeixisError
from deixis.model.files import require_free
from deixis.model.image import load_image
from deixis.model.progress import progress_bar
from deixis.scripts.page import Figure, Section, write_page
from deixis.train import recipe
from deixis.train.release import release
from deixis.train.run_folder import RunFolder

_QUERIES = ("wheel", "a motorbike", "somewhere to sit")


def run_quickstart(out: Path, recipe_name: str) -> dict[str, Any]:
    run, released, page = RunFolder(out / "run"), out / "release", out / "index.html"
    if not run.path.exists():
        require_free(out)
    _train(run, recipe_name)
    if not released.exists():
        release(run.path, released)

    model = GroundedModel.from_pretrained(released)
    records = [record for record in read_records(demo.write_photographs(run.data / "demo")) if record["image"]]
    seen, _ = _predictions(model, [one for one in records if one["split"] != "validation"], "training photographs")
    held_out, scores = _predictions(
        model, [one for one in records if one["split"] == "validation"], "held-out photographs"
    )
    field = LanguageField.load(run.field)
    sections = [
        Section(
            "Training photographs",
            "The model was last trained on these five, with model-labelled names and masks.",
            seen,
        ),
        Section(
            "Smoke test on two held-out photographs",
            "This checks that the release loads and scores. Two photographs measure nothing.",
            held_out,
            [
                [name, f"{score['value']:.2f}", f"{score['count']} cases", MEANINGS[name]]
                for name, score in scores.items()
            ],
        ),
        Section(
            "Language field",
            "Built on the stereo pair from the model's captions and SigLIP. The left view was a training photograph.",
            _field_figures(field, run),
        ),
    ]
    write_page(page, "Deixis quick start", sections)
    matches = [asdict(match) for match in field.query(_QUERIES[0])]
    paths = {"release": str(released), "field": str(run.field), "page": str(page)}
    return {**paths, "smoke_test": scores, "query": _QUERIES[0], "matches": matches}


def _train(run: RunFolder, recipe_name: str) -> None:
    """What `deepspeed train/stage*.py` runs on each rank, here as the only rank and on a free port."""
    stages = sorted(map(str, Path(recipe.__file__).parent.glob("stage*.py")))
    command = [sys.executable, *stages, "--recipe", recipe_name, "--out", str(run.path)]
    if subprocess.run(command, stdout=sys.__stderr__, check=False).returncode:
        raise DeixisError("training stopped; the cause is above")


def _predictions(model: GroundedModel, records: list[Record], title: str) -> tuple[list[Figure], dict[str, Any]]:
    figures, results = [], []
    for record in progress_bar(records, title, unit="image"):
        results.append(score_record(model, record))
        figures += [Figure(picture, f"model.{call}") for call, picture in results[-1].pictures.items()]
        image = load_image(record["image"] or "")
        reply = model.chat(image, CAPTION_PROMPTS[0], grounded=True, max_new_tokens=40)
        figures.append(Figure(draw_groundings(image, reply.groundings), f"model.chat: {reply.text}"))
    return figures, summarise(results)


def _field_figures(field: LanguageField, run: RunFolder) -> list[Figure]:
    figures = []
    for view in read_nerfstudio(demo.write_stereo_scene(run.data / "stereo")):
        for text in _QUERIES:
            drawn = field.render(text, view.name)
            found = ", ".join(match.caption for match in field.query(text)) or "no match"
            figures.append(
                Figure(draw_heat(view.image(), drawn.relevancy, drawn.mask), f"“{text}” in {view.name}: {found}")
            )
    return figures
