"""`deixis data check`, `show`, `convert`, `synthesize`, `label` and `download`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from deixis.model.errors import DeixisError, blame
from deixis.scripts.options import Json, report, unused_path

app = typer.Typer(help="Check, view, convert and make training data.", no_args_is_help=True)

Labels = Annotated[Path, typer.Argument(help="A label file or a folder, in any layout that Deixis reads.")]
Images = Annotated[Path | None, typer.Option(help="The folder of photographs, if it is not beside the labels.")]
Classes = Annotated[Path | None, typer.Option(help="A class file: phrases for codes, and which are exhaustive.")]
Native = Annotated[Path, typer.Option(help="A new .jsonl or .parquet file.")]
_SHOWN_CLASSES = 12


@app.command()
def check(
    path: Labels,
    images: Annotated[Path | None, typer.Option(help="Check the photographs in this folder too.")] = None,
    classes: Classes = None,
    as_json: Json = False,
) -> None:
    """Name the format, count what it holds, and list each bad record. Exits with 1 if there is one."""
    from deixis.data.checking import check_labels

    result = check_labels(path, images, classes)
    counts = [
        f"{name.replace('_', ' ')}: {n:,}"
        for name, n in result.items()
        if isinstance(n, int) and (n or name in ("images", "objects"))
    ]
    names = [f"{name} ({count:,})" for name, count in result["classes"].items()]
    counts += [
        f"{len(names)} classes: {', '.join(names[:_SHOWN_CLASSES])}{', ...' * (len(names) > _SHOWN_CLASSES)}"
    ] * bool(names)
    report(
        result,
        as_json,
        [f"format: {result['format']}", *counts, f"bad records: {len(result['problems'])}", *result["problems"]],
    )
    raise typer.Exit(bool(result["problems"]))


@app.command()
def show(
    path: Labels,
    out: Annotated[Path | None, typer.Option(help="The page to write. [default: a new file in out/]")] = None,
    task: Annotated[list[str] | None, typer.Option(help="Only this task. Repeatable.")] = None,
    count: Annotated[int, typer.Option(min=1, help="Samples of each task.")] = 6,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    images: Images = None,
    classes: Classes = None,
    as_json: Json = False,
) -> None:
    """Write an HTML gallery of samples as the model will get them."""
    from deixis.data.sources import read_records
    from deixis.scripts.gallery import write_gallery

    if out and out.suffix.lower() not in (".html", ".htm"):
        raise DeixisError(f"{out}: the page's name ends in .html")
    page = out or unused_path("samples", ".html")
    shown = write_gallery(read_records(path, images, classes), task or [], count, seed, page)
    report(
        {"page": str(page), "samples": shown}, as_json, [f"{page}: {sum(shown.values())} samples of {', '.join(shown)}"]
    )


@app.command()
def convert(
    paths: Annotated[list[Path], typer.Argument(help="Label files or folders. Labels of one image are merged.")],
    out: Native,
    images: Images = None,
    classes: Classes = None,
    labels_only: Annotated[
        bool, typer.Option("--labels-only", help="Keep image names as they are, unchecked.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write labels in the native format."""
    from deixis.data.readers.native import check_output, write_native
    from deixis.data.sources import read_records

    check_output(out)
    count = write_native(read_records(paths, images, classes, find_images=not labels_only), out)
    report({"out": str(out), "records": count}, as_json, [f"{out}: {count:,} records"])


@app.command()
def synthesize(
    paths: Annotated[list[Path], typer.Argument(help="Label files or folders. Labels of one image are merged.")],
    out: Native,
    kind: Annotated[list[str] | None, typer.Option(help="Repeatable. [default: all; llm_chat only with --llm]")] = None,
    per_image: Annotated[int, typer.Option(min=1, help="The most chats of each templated kind.")] = 2,
    llm: Annotated[
        str | None, typer.Option(help="Writes llm_chat: a hub id or folder, or the endpoint's model.")
    ] = None,
    endpoint: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible address. The key is OPENAI_API_KEY.")
    ] = None,
    embedder: Annotated[
        str, typer.Option(help="Finds similar class names.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
    coco_notes: Annotated[
        bool, typer.Option("--coco-notes", help="Add Deixis's model-labelled notes to the COCO images that have one.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    images: Images = None,
    classes: Classes = None,
    as_json: Json = False,
) -> None:
    """Add instruction data, hard negatives and grounded captions to any labelled set."""
    from deixis.data.readers.native import check_output, write_native
    from deixis.data.records import TEMPLATED_KINDS
    from deixis.data.sources import read_records
    from deixis.data.synthesis import llm_chat, templated, writers
    from deixis.data.synthesis.coco_notes import CocoNotes
    from deixis.data.synthesis.journal import Journal
    from deixis.model.progress import progress_bar

    check_output(out)
    if not llm and (endpoint or "llm_chat" in (kind or [])):
        raise DeixisError("llm_chat and --endpoint need --llm, the model that writes it")
    kinds = [one for one in kind or TEMPLATED_KINDS if one != "llm_chat"]
    counts: Counter[str] = Counter()
    records = progress_bar(read_records(paths, images, classes), "synthesize", unit="image")
    records = templated.synthesize(records, kinds, per_image, seed, counts, templated.NameLikeness(embedder))
    if llm:
        writer = writers.EndpointWriter(llm, endpoint) if endpoint else writers.LocalWriter(llm)
        records = llm_chat.write_chats(records, writer, Journal(out.with_name(f"{out.stem}.replies"), "key"), counts)
    count = write_native(CocoNotes().describe(records, seed, counts) if coco_notes else records, out)
    made = {name: n for name, n in counts.items() if not name.startswith("rejected: ")}
    rejected = {name.removeprefix("rejected: "): n for name, n in counts.items() if name not in made}
    lines = [f"{out}: {count:,} records", *(f"{name}: {n:,}" for name, n in sorted(counts.items()))]
    report({"out": str(out), "records": count, "samples": made, "rejected": rejected}, as_json, lines)


@app.command()
def label(
    path: Annotated[
        Path, typer.Argument(help="A folder of photographs with no labels, or labels whose boxes lack masks.")
    ],
    out: Annotated[Path, typer.Option(help="A folder for labels.jsonl and the work so far. The same one resumes.")],
    sam: str = "facebook/sam2.1-hiera-tiny",
    captioner: Annotated[
        str, typer.Option(help="A SmolVLM, Idefics3 or LLaVA model.")
    ] = "HuggingFaceTB/SmolVLM-500M-Instruct",
    masks_per_image: Annotated[int, typer.Option(min=1, help="Large, compact ones are kept first.")] = 16,
    min_quality: Annotated[float, typer.Option(help="The lowest IoU that SAM may estimate for a mask.")] = 0.85,
    prompts: Annotated[Path | None, typer.Option(help="A VQA jsonl of the questions to ask of each crop.")] = None,
    export: Annotated[bool, typer.Option("--export", help="Stop at the crops and questions.jsonl.")] = False,
    answers: Annotated[Path | None, typer.Option(help="Another runner's answers to questions.jsonl.")] = None,
    recognize: Annotated[bool, typer.Option("--recognize", help="Name each mask in place of captioning it.")] = False,
    model: Annotated[str | None, typer.Option(help="The release for --recognize. [default: shipped]")] = None,
    images: Images = None,
    classes: Classes = None,
    as_json: Json = False,
) -> None:
    """Make masks and descriptions with models. All of it is marked model-labelled."""
    from deixis.scripts.labelling import LabelJob

    job = LabelJob(path, out, sam)
    if recognize and (export or answers or prompts or job.has_labels()):
        raise DeixisError("--recognize is for photographs with no labels, and asks no questions")
    if model and not recognize:
        raise DeixisError("--model is for --recognize; --captioner names the model that captions")
    if recognize:
        result = job.name_photographs(model, masks_per_image, min_quality)
    elif job.has_labels():
        result = job.outline_boxes(images, classes)
    else:
        result = job.caption_photographs(
            None if export else answers or captioner, masks_per_image, min_quality, prompts
        )
    report(result, as_json, [f"{name}: {value}" for name, value in result.items()])


@app.command()
def download(
    names: Annotated[
        list[str], typer.Argument(help="coco, refcoco, visual-genome, llava-instruct, or a recipe for all of its sets.")
    ],
    out: Annotated[Path, typer.Option(help="The recipes look in datasets/.")] = Path("datasets"),
    mirror: Annotated[str | None, typer.Option(help="An address that serves each file as MIRROR/SET/FILE.")] = None,
    as_json: Json = False,
) -> None:
    """Fetch public data sets. Their own licences apply."""
    from deixis.data.download import SETS, download_set

    sets = [one for name in names for one in ([name] if name in SETS else _sets_of_recipe(name))]
    folders = {name: str(download_set(name, out, mirror)) for name in dict.fromkeys(sets)}
    report(folders, as_json, list(folders.values()))


def _sets_of_recipe(name: str) -> list[str]:
    from deixis.data.download import SETS
    from deixis.train.recipe import load_recipe

    with blame(f"{name!r} is none of {', '.join(SETS)}"):
        data = load_recipe(name).data
    paths = [path for one in (*data.train, *data.validation, *data.evaluation) for path in (one.path, one.images or "")]
    sets = [one for one in SETS if any(Path(path).parts[:2] == ("datasets", one) for path in paths)]
    if not sets:
        raise DeixisError(f"the recipe {name} names no public set")
    return sets
