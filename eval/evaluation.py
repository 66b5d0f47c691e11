"""One evaluation from start to end: read the questions, get their answers, mark them and store the result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deixis.data.identity import image_hash
from deixis.eval import results
from deixis.eval.answers import Row, read_answer
from deixis.eval.cases import (
    Case,
    by_image,
    first_images,
    hash_cases,
    hash_json,
    in_splits,
    question_ids,
    require_unique,
)
from deixis.eval.catalog import benchmark_class
from deixis.eval.graders import Graders
from deixis.eval.layouts import find_photographs
from deixis.eval.marking import Graded, mark_rows
from deixis.eval.options import Contestant, Options, TrainedImages
from deixis.eval.predictions import read_predictions, write_answers
from deixis.eval.running import collect, joined_ranks
from deixis.model.errors import DeixisError, blame

if TYPE_CHECKING:
    from deixis.eval.subjects import Subject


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
        self.cases, self._ids = first_images(self._all, self.limit), question_ids(cases)

    def question_ids(self) -> dict[Case, str]:
        """For files of questions and answers. They are the same whichever splits and images are chosen."""
        return {case: self._ids[case] for case in self.cases}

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
        from deixis.eval.companion_subjects import choose_companion
        from deixis.model.devices import choose_device, choose_dtype

        with ExitStack() as stack:
            state = stack.enter_context(joined_ranks())
            subject = choose_companion(contestant, self.benchmark) or subjects.choose(contestant, self.benchmark)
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
                "device": device.type,
                "dtype": str(choose_dtype("auto", device)).removeprefix("torch."),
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
            write_answers(folder / results.ANSWERS, self.question_ids(), collected.rows)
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
                f"the checkpoint trained on {len(seen):,} of these {len(groups):,} images, among them "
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
        if base:
            for case in self.cases:
                case.notes["base"] = read_answer(base[case.key], "text", None).text
            facts["hashes"] |= {"base_answers": hash_json([case.notes["base"] for case in self.cases])}
        graders = Graders(self.options, folder)
        marked = mark_rows(self.benchmark, self.cases, rows, graders)
        selection = {"split": list(self.splits), "limit": self.limit, "embedder": graders.embedder}
        result = {
            "format_version": results.FORMAT_VERSION,
            "benchmark": self.name,
            **marked.figures,
            "protocol": self.benchmark.protocol,
            "meanings": {name: self.benchmark.metrics[name].meaning for name in marked.figures["counts"]},
            "data": str(self.data),
            "options": self.options.recorded() | {name: value for name, value in selection.items() if value},
            **facts,
            "folder": str(folder),
        }
        results.write_result(folder, result, marked.estimates)
        return Outcome(result, folder, marked.graded)
