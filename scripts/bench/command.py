"""The command's options, and which module runs each benchmark."""

import sys
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from deixis.model.errors import DeixisError
from deixis.scripts.options import Json, report

Name = Literal[
    "train",
    "train-tuned",
    "train-chat",
    "train-heads",
    "sampler",
    "describe",
    "ground",
    "decode",
    "masks",
    "recognize",
    "field",
]
_MODULES = {"train": "training", "sampler": "sampler", "masks": "masks", "recognize": "recognition", "field": "field"}


def _count(text: str) -> Any:
    return typer.Option(min=1, help=text, show_default=False)


def bench(
    name: Name,
    backbone: Annotated[
        str | None, typer.Option(help="A hub id or a folder. [default: SmolVLM-256M; on a GPU, random:llava-7b]")
    ] = None,
    sam: Annotated[str | None, typer.Option(help="For ground, masks and train-heads.")] = None,
    second_encoder: Annotated[str | None, typer.Option(help="For describe, ground and train-heads.")] = None,
    precision: Annotated[Literal["auto", "bf16", "fp32"], typer.Option(help="Of both sides.")] = "auto",
    questions: Annotated[int | None, _count("For each image in training. [default: 7]")] = None,
    images: Annotated[int | None, _count("In each training step, or in all for masks.")] = None,
    regions: Annotated[int | None, _count("Regions, phrases or labels. [default: 32, 16 or 10]")] = None,
    tokens: Annotated[int | None, _count("In each answer. [default: 16 to describe, 128 to decode]")] = None,
    side: Annotated[int, typer.Option(min=16, max=8000, help="The width of the generated images.")] = 640,
    steps: Annotated[int, _count("Timed training steps, or repeats, after warming up. [default: 3]")] = 3,
    data: Annotated[
        Path | None, typer.Option(help="Labelled masks, or a scene for field. [default: the demo's]")
    ] = None,
    blocks: Annotated[int | None, _count("For recognize: time an untrained recognizer of so many.")] = None,
    as_json: Json = False,
) -> None:
    """Time Deixis beside a baseline on the same work."""
    with redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as scratch:
        import torch

        from deixis.scripts.bench.setup import Setup

        setup = Setup(
            Path(scratch),
            backbone,
            sam,
            second_encoder,
            precision,
            questions,
            images,
            regions,
            tokens,
            side,
            steps,
            data,
            blocks,
        )
        module = import_module(f"{__package__}.{_MODULES.get(name.partition('-')[0], 'inference')}")
        try:
            result = getattr(module, f"bench_{name.replace('-', '_')}")(setup)
        except torch.OutOfMemoryError:
            raise DeixisError("the GPU ran out of memory; choose a smaller --backbone or less work") from None
    result = {"name": name, **result, "hardware": setup.hardware}
    sides = [f"{side}: {_figures(result[side])}" for side in ("deixis", "baseline", "batched") if side in result]
    ratios = _figures({key: value for key, value in result.items() if "ratio" in key})
    report(result, as_json, [*sides, f"{ratios} on {setup.hardware}"])


def _figures(side: dict[str, Any]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {value:.4g}" for key, value in side.items() if isinstance(value, float))
