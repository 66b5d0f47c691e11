"""An evaluation as one HTML page: its figures, and its best and worst cases as pictures."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from deixis.data.images import open_record_image, shrunk
from deixis.data.pointing import whole_shape
from deixis.eval.answers import Answer
from deixis.eval.cases import Case
from deixis.eval.evaluation import Evaluation, Outcome
from deixis.eval.layouts import find_photographs
from deixis.eval.marking import Graded
from deixis.eval.overlap import union_mask
from deixis.eval.results import sample_line, table
from deixis.model.compact_mask import CompactMask
from deixis.model.drawing import draw_groundings, draw_regions
from deixis.model.errors import DeixisError
from deixis.model.results import Grounding, Instance
from deixis.scripts.page import Figure, Section, write_page

_SHOWN = 6  # of the best cases, and of the worst
_PICTURE_SIDE = 480
_MAX_DRAWN = 20


def write_report(path: Path, evaluation: Evaluation, outcome: Outcome) -> None:
    result, ranked = outcome.result, sorted(outcome.graded, key=lambda entry: -entry[0])
    facts = [["Model", result["model"]], ["Data", result["data"]]]
    facts += [[f"Hash of the {name}", value] for name, value in result["hashes"].items()]
    facts += [[name, str(value)] for name, value in result["options"].items()]
    sections = [
        Section("Figures", f"{sample_line(result)} Intervals come from resampling images.", [], table(result)),
        Section("Protocol", result["protocol"], [], [*map(list, result["meanings"].items()), *facts]),
    ]
    half = (len(ranked) + 1) // 2
    for title, some in (("Best cases", ranked[:half]), ("Worst cases", ranked[half:][::-1])):
        shown = _of_different_images(some)
        find_photographs([case.record for _, case, _ in shown], evaluation.data, evaluation.images, required=False)
        figures = [_figure(*entry, outlined=evaluation.benchmark.expects != "text") for entry in shown]
        sections.append(Section(title, "Where an answer outlines, the labels lie left of it.", figures))
    write_page(path, f"{result['benchmark']}: {result['model']}", sections)


def _of_different_images(graded: Sequence[Graded]) -> list[Graded]:
    first: dict[str, Graded] = {}
    for entry in graded:
        first.setdefault(entry[1].photograph, entry)
    return list(first.values())[:_SHOWN]


def _figure(mark: float, case: Case, answer: Answer, outlined: bool) -> Figure:
    said = f"({answer.fault})" if answer.fault else answer.text or f"{len(answer.instances)} outlined"
    lines = [f"Asked: {case.text}", f"Answer: {said:.600}", *(f"Right: {one:.600}" for one in case.references[:2])]
    lines += [f"Base model: {case.notes['base']:.600}"] if "base" in case.notes else []
    lines.append(f"Mark {mark:.2f}, question {case.key}")
    try:
        image = open_record_image(case.record) if Path(case.record["image"] or "").is_absolute() else None
    except DeixisError:
        image = None
    if image is None:  # predictions can be scored without the photographs
        return Figure(Image.new("RGB", (_PICTURE_SIDE, 8), "grey"), "\n".join([*lines, "(no photograph)"]))

    regions = case.regions()
    panels = [draw_regions(image, regions, [one.kind for one in regions])]
    if outlined:
        objects = case.objects[:_MAX_DRAWN]
        labels = ["ignored" if one["crowd"] else one["name"] or "target" for one in objects]
        groundings = [
            Grounding(
                one.phrase, (0, 0), [Instance(one.box, CompactMask.of(union_mask([one.mask], image.size)), one.score)]
            )
            for one in answer.instances[:_MAX_DRAWN]
        ]
        truth = draw_regions(image, [whole_shape(one, image.size) for one in objects], labels)
        panels = [truth, draw_groundings(image, groundings)]
    picture = Image.new("RGB", (image.width * len(panels), image.height))
    for place, panel in enumerate(panels):
        picture.paste(panel, (place * image.width, 0))
    picture = shrunk(picture, _PICTURE_SIDE * len(panels), _PICTURE_SIDE)
    return Figure(picture, "\n".join(lines))
