"""Scores of open-vocabulary queries in a 3D scene, with intervals."""

from collections.abc import Collection
from typing import Any

import numpy as np

from deixis.eval.field import protocol
from deixis.eval.field.labels import Questions, Target
from deixis.eval.field.maps import Draw, Drawn
from deixis.eval.results import figures
from deixis.eval.statistics import Estimate, Marks, Metric, Totals, estimate
from deixis.model.progress import progress_bar

METRICS = {
    "miou": Metric("LERF-OVS's 2D protocol: the mean IoU over pairs of frame and query."),
    "localisation": Metric("LERF-OVS's 2D protocol: any peak pixel of the blurred relevancy lies in a box."),
    "peak_on_object": Metric("Most peak pixels lie in a box. Unlike localisation, a flat map does not pass."),
    "miou_3d": Metric("The mean IoU of Gaussians that were selected in 3D and then drawn alone."),
    "accuracy_3d": Metric("The share of those pairs whose IoU is over 0.25."),
    "mask_iou": Metric("The mean IoU of the field's own mask, which has no per-picture scaling."),
    "found": Metric("The share of pairs for which the method claims that the thing is there."),
    "absent_empty": Metric("The share of absent queries for which it claims nothing."),
}


def score_queries(questions: Questions, draw: Draw, held_out: Collection[str] = ()) -> dict[str, Any]:
    """The whole is the labels' own names and the absent queries. `held_out` are frames that the method never saw."""
    targets = questions.targets
    marks = [_mark(one, draw(one.frame, one.size, one.text)) for one in progress_bar(targets, "queries", unit="query")]

    def over(wanted: list[bool]) -> dict[str, Estimate]:
        chosen = np.flatnonzero(wanted).tolist()
        return estimate(METRICS, Totals([marks[at] for at in chosen], [targets[at].frame for at in chosen]))

    whole = over([not one.is_long for one in targets])
    if questions.absent:
        claimed: set[str] = set()
        for frame, size in questions.frames.items():
            claimed |= {text for text in set(questions.absent) - claimed if draw(frame, size, text).claims_something}
        empty: list[Marks] = [{"absent_empty": text not in claimed} for text in questions.absent]
        whole |= estimate(METRICS, Totals(empty, questions.absent))

    splits = {"long": [one.is_long for one in targets]}
    if held_out:
        splits["held_out"] = [not one.is_long and one.frame in held_out for one in targets]
        splits["seen"] = [not one.is_long and one.frame not in held_out for one in targets]
    return figures(whole) | {
        "splits": {name: figures(over(wanted)) for name, wanted in splits.items() if any(wanted)},
        "meanings": {name: METRICS[name].meaning for name in whole},
        "frames": len(questions.frames),
        "model_labelled": questions.model_labelled,
        "cases": [{"frame": one.frame, "query": one.text, **its} for one, its in zip(targets, marks, strict=True)],
    }


def _mark(target: Target, drawn: Drawn) -> Marks:
    marks: Marks = {"found": drawn.claims_something}
    masks = {"miou_3d": drawn.selection, "mask_iou": drawn.mask}
    if drawn.relevancy is not None:
        blurred = protocol.blur(drawn.relevancy)
        inside = protocol.peaks_in_boxes(blurred, np.array(target.boxes))
        # Rounding can put a flat map's peak anywhere.
        is_flat = np.ptp(drawn.relevancy, axis=(1, 2)).max() < 1e-6
        marks |= {"localisation": bool(inside.any()), "peak_on_object": bool(inside.mean() > 0.5 and not is_flat)}
        masks["miou"] = protocol.segment(drawn.relevancy, blurred) if target.polygons else None
    if target.polygons:
        truth = target.mask()
        for name, mask in masks.items():
            if mask is not None:
                marks[name] = float((mask & truth).sum() / max((mask | truth).sum(), 1))
    if "miou_3d" in marks:
        marks["accuracy_3d"] = marks["miou_3d"] > 0.25
    return marks
