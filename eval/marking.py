"""From rows of answers to figures, for the whole benchmark and for each of its splits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deixis.data.records import size_of
from deixis.eval.answers import Answer, Row, read_answer
from deixis.eval.benchmark import Benchmark
from deixis.eval.cases import Case, by_image, by_split
from deixis.eval.graders import Graders
from deixis.eval.results import WHOLE, Result, figures
from deixis.eval.statistics import Estimate, Marks, Totals, estimate

Graded = tuple[float, Case, Answer]  # with the mark that it is ranked by


@dataclass(frozen=True)
class Marked:
    figures: Result
    estimates: dict[str, dict[str, Estimate]]  # by split, and then by metric
    graded: list[Graded]


def mark_rows(benchmark: Benchmark, cases: Sequence[Case], rows: Mapping[str, Row], graders: Graders) -> Marked:
    answers, marks, splits = {}, dict[Case, Marks](), by_split(cases)
    for case in cases:
        size = None if benchmark.expects == "text" else size_of(case.record)
        answers[case] = read_answer(rows.get(case.key), benchmark.expects, size, benchmark.options.threshold)
    for some in splits.values():
        marks.update(zip(some, benchmark.mark(some, [answers[case] for case in some], graders), strict=True))

    estimates, parts = {}, {}
    for split, some in {**(splits if len(splits) > 1 else {}), WHOLE: list(cases)}.items():
        totals = Totals([marks[case] for case in some], [case.photograph for case in some])
        estimates[split], faults = estimate(benchmark.metrics, totals), Counter(answers[case].fault for case in some)
        parts[split] = figures(estimates[split]) | {"samples": len(some), "images": len(by_image(some))}
        parts[split] |= {"missing": faults["missing"], "unparsable": faults["unparsable"]}

    graded = []
    for case, earned in marks.items():
        graded += [(float(earned[key]), case, answers[case]) for key in benchmark.ranked_by if key in earned][:1]
    return Marked(parts.pop(WHOLE) | {"splits": parts}, estimates, graded)
