"""One evaluation from start to end: read the questions, get their answers, mark them and store the result."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deixis.data.identity import image_hash
from deixis.data.records import size_of
from deixis.eval import results
from deixis.eval.answers import Answer, Row, read_answer
from deixis.eval.cases import Case, by_image, by_split, first_images, hash_cases, hash_json, in_splits, require_unique
from deixis.eval.catalog import benchmark_class
from deixis.eval.graders import Graders
from deixis.eval.layouts import find_photographs
from deixis.eval.options import Contestant, Options, TrainedImages
from deixis.eval.predictions import read_predictions, write_answers
from deixis.eval.running import collect, joined_ranks
from deixis.eval.statistics import Estimate, Marks, Totals, estimate
from deixis.model.errors import DeixisError, blame

if TYPE_CHECKING:
    from deixis.eval.subjects import Subject

Graded = tuple[float, Case, Answer]  # with the mark that it is ranked by


@dataclass(frozen=True)
class Outcome:
    result: results.Result
    folder: Path
    graded: list[Graded]


@dataclass
class Evaluation:
    name: str
    data: Path
    options: Options = field(default_factory=Options)
    images: Path | None = None
    splits: Sequence[str] = ()
    limit: int | None = None  # images
    out: Path | None = None

    def __post_init__(self) -> None:
        for path in filter(None, (self.data, self.images)):
            if not path.exists():
                raise DeixisError(f"{path}: no such file or folder")
        self.benchmark = benchmark_class(self.name)(self.options, self.images)
        cases = self.benchmark.read(self.data)
        require_unique(cases)
        with blame(self.data):
            if not cases:
                raise DeixisError(f"it has no questions for {self.name}")
            self._all = in_splits(cases, self.splits)
        self.cases = first_images(self._all, self.limit)

    def score_predictions(self, paths: Sequence[Path]) -> Outcome:
        rows, unmatched = read_predictions(paths, self._all)
        if self.benchmark.needs_base and not self.options.base_answers:
            raise DeixisError(f"with --predictions, {self.name} needs --base-answers")
        hashes = {"predictions": hash_json(rows), "data": hash_cases(self.cases)}
        folder = self._folder(identity := {"benchmark": self.name, **hashes})
        with results.claim(folder, identity):
            facts = {"model": ", ".join(map(str, paths)), "unmatched": unmatched, "hashes": hashes}
            return self._finish(folder, rows, self._given_base(), facts)

    def run(self, contestant: Contestant) -> Outcome | None:
        """Only the first rank gets the outcome."""
        from deixis.eval import subjects
        from deixis.model.devices import choose_device, choose_dtype

        with ExitStack() as stack:
            state = stack.enter_context(joined_ranks())
            subject = subjects.choose(contestant, self.benchmark)
            needs_base = self.benchmark.needs_base and not self.options.base_answers
            base = subjects.choose(replace(contestant, base=True), self.benchmark) if needs_base else None
            base_rows = self._given_base()
            overlap = self._keep_out(subject, contestant.trained_images)
            hashes = {
                "checkpoint": subject.hash,
                "data": hash_cases(self.cases),
                "images": hash_json([image_hash(group[0].record) for group in by_image(self.cases)]),
            }
            device = choose_device()
            how = {
                "device": f"{device.type}, {choose_dtype('auto', device)}",
                "one_at_a_time": contestant.one_at_a_time,
            }
            identity = {"benchmark": self.name, "version": version("deixis"), **hashes, **how}
            folder = self._folder(identity := identity | self.options.for_asking())
            if state.is_main_process:
                stack.enter_context(results.claim(folder, identity))
            collected = collect(subject, self.cases, folder / "journal", state)
            if base:
                base_rows = collect(base, self.cases, folder / "base-journal", state).rows
            if not state.is_main_process:
                return None
            write_answers(folder / results.ANSWERS, self.cases, collected.rows)
            facts = {"model": subject.name, **overlap, "hashes": hashes, **how}
            facts |= {"seconds": collected.seconds, "resumed_images": collected.resumed}
            return self._finish(folder, collected.rows, base_rows, facts)

    def _keep_out(self, subject: "Subject", policy: TrainedImages) -> dict[str, int]:
        """Find the photographs, and deal with those that the subject trained on."""
        if policy == "skip":  # before the limit, so that it counts the images that are scored
            self.cases = self._all
        find_photographs({id(case.record): case.record for case in self.cases}.values(), self.data, self.images)
        groups = by_image(self.cases)
        seen = {group[0].photograph: group[0].image for group in groups if group[0].record in subject.trained_on}
        if seen and (policy == "refuse" or (policy == "skip" and len(seen) == len(groups))):
            raise DeixisError(
                f"{subject.name} trained on {len(seen):,} of these {len(groups):,} images, among them "
                f"{min(seen.values())}; --trained-images skip leaves them out, and allow scores them and says so"
            )
        if policy == "skip":
            self.cases = first_images([case for case in self.cases if case.photograph not in seen], self.limit)
        return {"trained_images": len(seen) * (policy == "allow"), "skipped_images": len(seen) * (policy == "skip")}

    def _given_base(self) -> dict[str, Row]:
        if not (path := self.options.base_answers):
            return {}
        rows, _ = read_predictions([path], self._all)
        if unanswered := next((case for case in self.cases if case.key not in rows), None):
            raise DeixisError(f"{path}: it has no answer to question {unanswered.key}")
        return rows

    def _folder(self, identity: dict[str, Any]) -> Path:
        return self.out or results.DEFAULT_ROOT / f"{self.name}-{hash_json(identity)[:8]}"

    def _finish(self, folder: Path, rows: dict[str, Row], base: dict[str, Row], facts: dict[str, Any]) -> Outcome:
        benchmark, answers, marks = self.benchmark, {}, dict[Case, Marks]()
        for case in self.cases:
            size = None if benchmark.expects == "text" else size_of(case.record)
            answers[case] = read_answer(rows.get(case.key), benchmark.expects, size, self.options.threshold)
            if base:
                case.notes["base"] = read_answer(base[case.key], "text", None).text
        graders, splits = Graders(self.options, folder), by_split(self.cases)
        for cases in splits.values():
            marks.update(zip(cases, benchmark.mark(cases, [answers[case] for case in cases], graders), strict=True))

        estimates, parts = dict[str, dict[str, Estimate]](), {}
        for split, cases in {**(splits if len(splits) > 1 else {}), "": self.cases}.items():
            totals = Totals([marks[case] for case in cases], [case.photograph for case in cases])
            estimates[split], faults = estimate(benchmark.metrics, totals), Counter(answers[c].fault for c in cases)
            parts[split] = results.figures(estimates[split]) | {"samples": len(cases), "images": len(by_image(cases))}
            parts[split] |= {"missing": faults["missing"], "unparsable": faults["unparsable"]}
        selection = {"split": list(self.splits), "limit": self.limit, "embedder": graders.embedder}
        result = {
            "format_version": results.FORMAT_VERSION,
            "benchmark": self.name,
            **parts.pop(""),
            "splits": parts,
            "protocol": benchmark.protocol,
            "meanings": {name: benchmark.metrics[name].meaning for name in estimates[""]},
            "data": str(self.data),
            "options": self.options.recorded() | {name: value for name, value in selection.items() if value},
            **facts,
            "folder": str(folder),
        }
        results.write_result(folder, result, estimates)
        ranks = ((next((marks[c][key] for key in benchmark.ranked_by if key in marks[c]), None), c) for c in marks)
        return Outcome(result, folder, [(float(rank), case, answers[case]) for rank, case in ranks if rank is not None])
