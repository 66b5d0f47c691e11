"""A checkpoint's hash. A stage's model and its release, wherever they lie, have the same one."""

from pathlib import Path

import xxhash

from deixis.eval.cases import hash_json
from deixis.model import hub
from deixis.model.checkpoint import WEIGHTS, read_manifest
from deixis.model.companions import Companion, read_companion
from deixis.model.files import hash_files
from deixis.model.tensors import TensorReader


def hash_checkpoint(folder: Path) -> str:
    manifest = read_manifest(folder)
    settings = manifest.model_dump(mode="json", exclude_defaults=True)
    settings["model"] |= {name: hash_source(source) for name, source in manifest.model.sources().items()}
    return hash_json([settings, _hash_weights(folder)])


def hash_companion(kind: Companion, folder: Path) -> str:
    config = read_companion(kind, folder)
    sources = {name: hash_source(source) for name, source in config.sources().items()}
    return hash_json([config.model_dump(mode="json") | sources, _hash_weights(folder)])


def _hash_weights(folder: Path) -> dict[str, str]:
    weights = TensorReader(folder, WEIGHTS)
    return {name: xxhash.xxh3_128_hexdigest(tensor.float().numpy().tobytes()) for name, tensor in weights.items()}


def hash_source(source: str) -> str:
    """A pinned hub id stands for itself, and a local base model for the content of its files."""
    if not hub.is_local(source):
        return source
    with hub.fetching(source):
        path = Path(source)
        inside = (one for one in sorted(path.rglob("*")) if "/." not in f"/{one.relative_to(path).as_posix()}")
        return hash_files([path] if path.is_file() else filter(Path.is_file, inside))
