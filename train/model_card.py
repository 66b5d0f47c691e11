"""A release's README."""

import shlex
from pathlib import Path
from typing import Any

from deixis.eval.metrics import MEANINGS
from deixis.eval.options import flag
from deixis.eval.results import Result, sample_line, table
from deixis.model import hub
from deixis.model.config import ModelConfig

_USE = """```python
from deixis.model import GroundedModel

model = GroundedModel.from_pretrained("path/to/this/folder")
print(model.chat("photo.jpg", "Describe the image briefly.").text)
```"""


def model_card(
    config: ModelConfig,
    history: list[dict[str, Any]],
    merged: bool,
    rounded: bool,
    results: list[Result],
    notes: str | None,
) -> str:
    sources = config.sources()
    on_hub = [hub.split_revision(source)[0] for source in sources.values() if not hub.is_local(source)]
    lines = ["---", "library_name: deixis", f"base_model: [{', '.join(on_hub)}]", "---", "", "# A Deixis model", ""]
    lines += [f"Trained weights {'merged into a full backbone' if merged else 'and adapters over base models'}.", ""]
    lines += [
        _USE,
        "",
        *([notes.strip(), ""] if notes else []),
        "## Base models",
        "",
        "Their licences, and those of the training data, apply.",
        "",
    ]
    for role, source in sources.items():
        lines.append(f"- {role}: " + (f"`{Path(source).name}`, included" if hub.is_local(source) else f"`{source}`"))

    lines += ["", "## Training", "", "| Stage | Trained | Tasks | Records | Samples |", "|---|---|---|---|---|"]
    for entry in history:
        trained, tasks = ", ".join(entry["trained"]), ", ".join(entry["tasks"])
        lines.append(f"| {entry['stage']} | {trained} | {tasks} | {entry['images']:,} | {entry['samples']:,} |")

    last = history[-1]
    if last["scores"]:
        chosen = " They also chose this checkpoint, so these figures flatter it." if last["kept"] == "best" else ""
        lines += ["", "## Validation", "", f"On {last['validation_images']} images kept out of the last stage.{chosen}"]
        lines += ["", "| Metric | Value | Cases | Meaning |", "|---|---|---|---|"]
        for name, score in last["scores"].items():
            lines.append(f"| `{name}` | {score['value']:.3f} | {score['count']} | {MEANINGS[name]} |")
    if results:
        lines += [
            "",
            "## Benchmarks",
            "",
            "From `deixis eval`" + (", before merging" if merged else ", before rounding" * rounded) + ".",
        ]
        lines += [line for result in results for line in _benchmark(result)]
    if not notes:
        lines += [
            "",
            "## Limits",
            "",
            "It has not been tested on phrases or kinds of image that its training data lacks.",
        ]
    return "\n".join(lines) + "\n"


def _benchmark(result: Result) -> list[str]:
    command = ["deixis", "eval", result["benchmark"], "--data", Path(result["data"]).name or "."]
    for name, value in result["options"].items():
        for one in value if isinstance(value, list) else [value]:
            command += [flag(name)] if one is True else [flag(name), str(one)]
    header, *rows = (f"| {' | '.join(row)} |" for row in table(result))
    hashes = ", ".join(f"{name} `{value}`" for name, value in result["hashes"].items())
    meanings = [f"- `{name}`: {meaning}" for name, meaning in result["meanings"].items()]
    lines = ["", f"### {result['benchmark']}", "", "    " + " ".join(shlex.join(command).split()), ""]
    lines += [f"{sample_line(result)} {result['protocol']}", "", header, "|---" * header.count(" |") + "|", *rows]
    return [*lines, "", *meanings, "", f"Hashes: {hashes}."]
