"""Turning a run into a folder that can be moved anywhere."""

import shutil
from pathlib import Path
from typing import Any

import torch

from deixis.eval.fingerprint import hash_checkpoint
from deixis.eval.results import DEFAULT_ROOT, find_results
from deixis.model import hub
from deixis.model.checkpoint import (
    CONFIG,
    HISTORY,
    TRAINED_IMAGES,
    WEIGHTS,
    Manifest,
    load_network,
    merge_lora,
    read_manifest,
    write_manifest,
)
from deixis.model.config import Part
from deixis.model.errors import DeixisError
from deixis.model.files import atomic_folder, read_json, write_text
from deixis.model.network import GroundedNetwork
from deixis.model.tensors import TensorReader, write_tensors
from deixis.train.model_card import model_card
from deixis.train.run_folder import RunFolder

_BACKBONE_PARTS: set[Part] = {"tower", "projector", "llm", "lora"}


def release(
    run: Path,
    out: Path,
    merge: bool = False,
    dtype: torch.dtype = torch.float32,
    half: bool = False,
    notes: str | None = None,
) -> None:
    """`run` is a run, whose last finished stage is taken, or one model folder.

    With `merge`, the backbone is written whole as `dtype`, with its adapters folded in. With `half`, the trained
    weights are rounded to fp16. `notes` is Markdown on the model's making and limits.
    The model card gets the results of `deixis eval` on these weights, from its default folder and from inside `run`.
    """
    source = _find_result(run)
    manifest, history = read_manifest(source), read_json(source / HISTORY)
    results = find_results(hash_checkpoint(source), [DEFAULT_ROOT, run])
    with atomic_folder(out) as draft:
        # Loading checks every tensor now, and not on the machine of whoever gets the release.
        network = load_network(source, dtype if merge else torch.bfloat16)
        stored = [part for part in manifest.stored if not (merge and part in _BACKBONE_PARTS)]
        weights = TensorReader(source, WEIGHTS)
        names = [name for part in stored for name in network.parameters_of(part)]
        write_tensors(draft, WEIGHTS, ((name, weights[name].half() if half else weights[name]) for name in names))
        sources: dict[str, Any] = {
            name: hub.bundle(base, draft / "base" / name)
            for name, base in manifest.model.sources().items()
            if not (merge and name in ("backbone", "tower"))
        }
        if merge:
            sources |= {"backbone": _write_backbone(network, draft / "base" / "backbone"), "tower": None}
            sources["plain_chat"] = None  # it needs the base model as it was
        released = Manifest(
            model=manifest.model.model_copy(update=sources), lora=network.lora, trained=manifest.trained, stored=stored
        )
        write_manifest(draft, released, root=draft)
        network.codec.tokenizer.save_pretrained(draft / "tokenizer")
        for name in (HISTORY, TRAINED_IMAGES):
            shutil.copyfile(source / name, draft / name)
        write_text(draft / "README.md", model_card(manifest.model, history, merge, half, results, notes))


def _find_result(run: Path) -> Path:
    if (run / CONFIG).exists():
        return run.resolve()
    folder = RunFolder(run)
    folder.check()
    model = folder.latest_model(before="field")
    if model is None:
        raise DeixisError(f"{run}: no stage has finished")
    return model


def _write_backbone(network: GroundedNetwork, folder: Path) -> str:
    merge_lora(network)
    model = network.backbone.model
    model.config.image_token_id = network.codec.image
    vars(network.language).pop("peft_config", None)
    with hub.quiet_transformers():
        model.save_pretrained(folder)
        network.backbone.processor.save_pretrained(folder)
    return str(folder)
