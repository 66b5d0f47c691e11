"""A model folder: `config.json`, and the weights of the parts that were trained. The rest comes from base models."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft.tuners.lora import LoraLayer

from deixis.model import hub
from deixis.model.config import LoraSettings, ModelConfig, Part, Settings, parse
from deixis.model.errors import DeixisError
from deixis.model.files import read_versioned_json, write_json
from deixis.model.network import GroundedNetwork
from deixis.model.tensors import TensorReader

FORMAT_VERSION = 1
CONFIG = "config.json"
HISTORY = "training.json"
TRAINED_IMAGES = "trained_images.json"
WEIGHTS = "weights"
SHIPPED = Path(__file__).with_name("shipped")


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    model: ModelConfig
    lora: LoraSettings | None = None
    trained: list[Part] = []  # noqa: RUF012
    stored: list[Part] = []  # noqa: RUF012  # a merged release holds the other trained parts in its backbone


def find_folder(source: str | os.PathLike[str] | None) -> Path:
    """A local folder, or a hub model's. None, or "shipped" where no folder has that name, is the package's."""
    if source is not None and (folder := Path(source).expanduser()).exists():
        return folder.resolve()
    if source is None or str(source) == SHIPPED.name:
        return SHIPPED.resolve()
    with hub.fetching(str(source)):
        name, revision = hub.split_revision(str(source))
        return Path(snapshot_download(name, revision=revision)).resolve()


def find_model(source: str | os.PathLike[str] | None) -> Path:
    """As `find_folder`, but it must hold a grounded model: a run, or a captioner alone, is refused."""
    folder = find_folder(source)
    if not (folder / CONFIG).is_file():
        hint = "; it is a run, so release it first with `deixis release`" if (folder / "run.json").exists() else ""
        raise DeixisError(f"{folder}: not a checkpoint, as it has no {CONFIG}{hint}")
    return folder


def read_manifest(folder: Path) -> Manifest:
    """With local base models as absolute paths."""
    manifest = parse(Manifest, read_versioned_json(folder / CONFIG, FORMAT_VERSION), folder / CONFIG)
    # A run may use base models from anywhere on its machine. A release is for passing on, so it must hold its own.
    root = None if is_in_a_run(folder) else folder
    local = {name: hub.locate(source, folder, root) for name, source in manifest.model.sources().items()}
    return manifest.model_copy(update={"model": manifest.model.model_copy(update=local)})


def is_in_a_run(folder: Path) -> bool:
    return (folder.resolve().parent.parent / "run.json").exists()


def write_manifest(folder: Path, manifest: Manifest, root: Path) -> None:
    """Base models under `root` are named relative to `folder`, so that `root` can be moved."""
    inside = {
        name: f"./{Path(os.path.relpath(source, folder.resolve())).as_posix()}"
        for name, source in manifest.model.sources().items()
        if Path(source).is_relative_to(root.resolve())
    }
    movable = manifest.model_copy(update={"model": manifest.model.model_copy(update=inside)})
    write_json(folder / CONFIG, movable.model_dump(mode="json"))


def load_network(folder: Path, dtype: torch.dtype) -> GroundedNetwork:
    manifest = read_manifest(folder)
    network = GroundedNetwork(manifest.model, dtype)
    if manifest.lora:
        network.add_lora(manifest.lora)
    network.trained = set(manifest.trained)
    load_weights(network, manifest.stored, folder)
    return network


def load_weights(network: GroundedNetwork, parts: Iterable[Part], folder: Path) -> None:
    """`folder` must hold exactly the tensors of `parts`."""
    wanted = {name: parameter for part in parts for name, parameter in network.parameters_of(part).items()}
    stored = TensorReader(folder, WEIGHTS)
    for names, fault in ((wanted.keys() - set(stored), "missing"), (set(stored) - wanted.keys(), "unexpected")):
        if names:
            raise DeixisError(f"{folder}: {len(names)} {fault} tensors, the first being {min(names)}")
    for name, parameter in wanted.items():
        tensor = stored[name]
        if tensor.shape != parameter.shape:
            raise DeixisError(f"{folder}: {name} has shape {list(tensor.shape)}, not {list(parameter.shape)}")
        parameter.data.copy_(tensor)


def merge_lora(network: GroundedNetwork) -> None:
    """Fold the adapters into the language model, which then runs at its base speed."""
    for name, module in list(network.language.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            network.language.set_submodule(name, module.get_base_layer())
    network.lora = None
