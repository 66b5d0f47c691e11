"""The two smaller models that a model folder may hold, each in a subfolder of its name: settings and files."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from deixis.model import hub
from deixis.model.checkpoint import CONFIG, FORMAT_VERSION, SHIPPED, find_folder, is_in_a_run, load_weights
from deixis.model.config import LoraSettings, Settings, parse
from deixis.model.errors import DeixisError
from deixis.model.files import read_versioned_json

Companion = Literal["recognizer", "captioner"]
COMPANIONS: tuple[Companion, ...] = get_args(Companion)
# Bounded, so that a damaged configuration cannot ask for all memory.
_Size = Annotated[int, Field(gt=0, le=4096)]


class RecognizerShape(Settings):
    blocks: _Size = 2  # the language model's first ones
    last_block: bool = False  # its last one follows them
    lora: LoraSettings = LoraSettings(rank=8, alpha=16)


class RecognizerConfig(RecognizerShape):
    backbone: str
    image_side: _Size | None = None

    def sources(self) -> dict[str, str]:
        return {"backbone": self.backbone}


class CaptionerShape(Settings):
    encoder: str = "timm/convnext_tiny.fb_in22k"
    side: Annotated[int, Field(ge=32, le=1024)] = 224  # pixels of its square input
    attention: Literal["soft", "hard", "none"] = "soft"
    width: _Size = 192
    attention_width: _Size = 128

    def sources(self) -> dict[str, str]:
        return {"encoder": self.encoder}


class CaptionerConfig(CaptionerShape):
    words: Annotated[list[str], Field(min_length=1, max_length=200_000)]


class CompanionManifest(Settings):
    format_version: int = FORMAT_VERSION
    kind: Companion
    model: Any  # the configuration of its kind


def find_companion(kind: Companion, folder: Path) -> Path | None:
    """In a model folder, or in a run that has finished training one."""
    return next((one for one in (folder / kind, folder / kind / "model") if (one / CONFIG).is_file()), None)


def require_companion(kind: Companion, source: str | os.PathLike[str] | None) -> Path:
    """Without a `source`, the shipped one."""
    if not (folder := find_companion(kind, find_folder(source))):
        raise DeixisError(f"{source or SHIPPED}: it has no {kind}; train/{kind}.py trains one")
    return folder


def read_companion(kind: Companion, folder: Path) -> Any:
    """Its configuration, with a local base model as an absolute path."""
    path, folder = folder / CONFIG, folder.resolve()
    manifest = parse(CompanionManifest, read_versioned_json(path, FORMAT_VERSION), path)
    if manifest.kind != kind:
        raise DeixisError(f"{folder}: it holds a {manifest.kind}, not a {kind}")
    config: Any = parse(RecognizerConfig if kind == "recognizer" else CaptionerConfig, manifest.model, path)
    # As for the grounded model, only a run may use base models from outside.
    root = None if is_in_a_run(folder) else folder.parent
    return config.model_copy(update={name: hub.locate(one, folder, root) for name, one in config.sources().items()})


def load_companion_weights(network: Any, folder: Path) -> None:
    load_weights(network, network.PARTS, folder)
