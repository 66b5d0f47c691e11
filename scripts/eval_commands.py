"""`deixis eval BENCHMARK` and `deixis eval compare`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from deixis.eval.catalog import BENCHMARKS
from deixis.eval.options import Contestant, Options, TrainedImages
from deixis.model.errors import DeixisError
from deixis.scripts.field_eval import lerf_ovs
from deixis.scripts.options import Json, Model, report

app = typer.Typer(help="Score a checkpoint, or another model's answers, on a benchmark.", no_args_is_help=True)


def evaluate(
    context: typer.Context,
    data: Annotated[Path, Option(help="The benchmark's file or folder, as published.")],
    model: Model = None,
    predictions: Annotated[list[Path] | None, Option(help="Score these answers; load no model. Repeatable.")] = None,
    images: Annotated[Path | None, Option(help="The folder of photographs, if it is not near the data.")] = None,
    split: Annotated[list[str] | None, Option(help="Only this split. Repeatable.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Only a fixed random slice of this many images.")] = None,
    out: Annotated[Path | None, Option(help="The same folder resumes. [default: one in out/eval/]")] = None,
    trained_images: Annotated[TrainedImages, Option(help="For images that the checkpoint trained on.")] = "refuse",
    base: Annotated[bool, Option("--base", help="Score the checkpoint's base model instead.")] = False,
    true_boxes: Annotated[str | None, Option(help="res: score the true boxes through this frozen SAM.")] = None,
    one_at_a_time: Annotated[bool, Option("--one-at-a-time", help="Share nothing between questions.")] = False,
    captioner: Annotated[
        bool, Option("--captioner", help="captions, attention: score the attention captioner.")
    ] = False,
    beams: Annotated[int | None, Option(min=1, help="For --captioner. [default: 3]")] = None,
    top_k: Annotated[int, Option(min=1, help="recognition: how many labels count.")] = Options.top_k,
    search: Annotated[Literal["one-shot", "greedy", "beam"], Option(help="For recognition.")] = Options.search,
    commonest: Annotated[
        list[Path] | None, Option(help="recognition: always answer these training labels' commonest. Repeatable.")
    ] = None,
    export_questions: Annotated[Path | None, Option(help="Only write the questions, for another model.")] = None,
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="The score from which an instance counts. [default: the model's]")
    ] = None,
    absent: Annotated[int | None, Option(min=0, help="categories: absent classes an image; drops AP.")] = None,
    phrases: Annotated[Path | None, Option(help="categories: YAML of the classes to ask, and their phrases.")] = None,
    task: Annotated[list[str] | None, Option(help="regions: choice, naming or captions. Repeatable.")] = None,
    min_area: Annotated[float, Option(min=0, max=1, help="regions: only objects from this share of the image.")] = 0,
    by_grounding: Annotated[bool, Option("--by-grounding", help="pope: ask `ground`, not chat.")] = False,
    instruction: Annotated[str, Option(help="A line to add to each chat question.")] = "",
    max_new_tokens: Annotated[int | None, Option(min=1, help="[default: the benchmark's]")] = None,
    base_answers: Annotated[Path | None, Option(help="retention: the base model's answers.")] = None,
    tokenizer: Annotated[Literal["ptb", "plain"], Option(help="For captions. ptb, the standard, needs Java.")] = "ptb",
    embedder: Annotated[str, Option(help="For the metrics named embedding.")] = Options.embedder,
    judge: Annotated[str | None, Option(help="The judge's model at --endpoint.")] = None,
    endpoint: Annotated[str | None, Option(help="An OpenAI-compatible address. The key is OPENAI_API_KEY.")] = None,
    judge_temperature: Annotated[float, Option(min=0)] = Options.judge_temperature,
    rules: Annotated[Path | None, Option(help="The published rule.json, for the judge.")] = None,
    as_json: Json = False,
) -> None:
    options = Options(
        threshold=threshold,
        absent=absent,
        phrases=phrases,
        task=tuple(task or ()),
        min_area=min_area,
        by_grounding=by_grounding,
        instruction=instruction,
        max_new_tokens=max_new_tokens,
        base_answers=base_answers,
        tokenizer=tokenizer,
        embedder=embedder,
        judge=judge,
        endpoint=endpoint,
        judge_temperature=judge_temperature,
        rules=rules,
        top_k=top_k,
        search=search,
        beams=beams,
    )
    who = base, true_boxes, one_at_a_time, captioner, commonest
    how = by_grounding, instruction, max_new_tokens, beams, search != Options.search, export_questions
    if predictions and any((*who, *how)):
        raise DeixisError("--predictions are answers already, so it takes no option that says who is asked or how")
    with redirect_stdout(sys.stderr):
        from deixis.eval.evaluation import Evaluation
        from deixis.eval.predictions import write_questions
        from deixis.eval.results import sample_line, table
        from deixis.scripts.eval_report import write_report

        evaluation = Evaluation(str(context.info_name), data, options, images, split or (), limit, out)
    if export_questions:
        write_questions(export_questions, evaluation.question_ids())
        count = len(evaluation.cases)
        return report(
            {"out": str(export_questions), "samples": count}, as_json, [f"{export_questions}: {count:,} questions"]
        )

    with redirect_stdout(sys.stderr):
        contestant = Contestant(
            model, base, true_boxes, one_at_a_time, trained_images, captioner, tuple(commonest or ())
        )
        outcome = evaluation.score_predictions(predictions) if predictions else evaluation.run(contestant)
        if outcome is None:  # another rank reports
            return None
        write_report(page := outcome.folder / "report.html", evaluation, outcome)
    lines = [*_aligned(table(outcome.result)), sample_line(outcome.result), f"Report: {page}"]
    return report(outcome.result | {"report": str(page)}, as_json, lines)


for _name, (_, _summary) in BENCHMARKS.items():
    app.command(_name, help=_summary)(evaluate)
app.command()(lerf_ovs)


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(help="An evaluation's folder.")],
    second: Annotated[Path, typer.Argument(help="Another's, of the same questions.")],
    as_json: Json = False,
) -> None:
    """The second run minus the first, with paired intervals."""
    from deixis.eval import results

    result = results.compare(first, second)
    lines = [f"{result['models'][1]} minus {result['models'][0]}", *_aligned(results.table(result))]
    if result["changed_options"]:
        lines.append(f"The runs differ in: {', '.join(result['changed_options'])}")
    if result["speed_ratio"]:
        lines.append(f"The second answered {result['speed_ratio']:.2f} times as fast.")
    report(result, as_json, lines)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
