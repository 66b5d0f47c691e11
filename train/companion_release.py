"""Releasing a run with its recognizer and captioner, each as a subfolder."""

import shutil
from collections.abc import Callable
from pathlib import Path

from deixis.eval.fingerprint import hash_source
from deixis.model import hub
from deixis.model.checkpoint import CONFIG, HISTORY, TRAINED_IMAGES, WEIGHTS, read_manifest, write_manifest
from deixis.model.companions import (
    COMPANIONS,
    Companion,
    CompanionManifest,
    find_companion,
    load_companion_weights,
    read_companion,
)
from deixis.model.errors import DeixisError
from deixis.model.files import atomic_folder, read_json, read_text, write_text
from deixis.model.nets.captioner import CaptionerNetwork
from deixis.model.nets.recognizer import RecognizerNetwork
from deixis.model.tensors import TensorReader
from deixis.train.run_folder import RunFolder


def release_all(run: Path, out: Path, release_grounded: Callable[[Path, Path], None]) -> None:
    """`release_grounded` writes a run's or a folder's grounded model into an empty folder.

    A run with no grounded stage takes that model, and whichever of the two it did not train, from its `--init`.
    """
    folder = RunFolder(run)
    begun = [kind for kind in COMPANIONS if folder.exists() and folder.has_progress(kind)]
    if unfinished := next((kind for kind in begun if not folder.model(kind).exists()), None):
        raise DeixisError(f"{folder.stage(unfinished)} is unfinished; run it again to resume it")
    inits = [Path(init) for kind in begun if (init := folder.settings(kind)["init"])]
    found = {kind: one for kind in COMPANIONS for place in (*inits, run) if (one := find_companion(kind, place))}
    if not found:
        return release_grounded(run, out)

    has_own = (run / CONFIG).exists() or (folder.exists() and folder.latest_model(before="field"))
    grounded = run if has_own else next((one for one in (*inits, folder.holder) if (one / CONFIG).exists()), None)
    if "recognizer" in begun and not grounded:
        raise DeixisError(f"{run}: the model that its recognizer was trained for is gone; restore its --init")
    with atomic_folder(out) as draft:
        if grounded:
            release_grounded(grounded, draft)
        card = [read_text(draft / "README.md") if grounded else "# A Deixis captioner\n"]
        card += [_release(kind, source, draft) for kind, source in found.items()]
        write_text(draft / "README.md", "\n".join(card))
    return None


def _release(kind: Companion, source: Path, out: Path) -> str:
    """Gives its section of the model card."""
    config, folder = read_companion(kind, source), out / kind
    # Loading checks every tensor now, and not on the machine of whoever gets the release.
    load_companion_weights((RecognizerNetwork if kind == "recognizer" else CaptionerNetwork)(config), source)
    folder.mkdir()
    for path in (*TensorReader(source, WEIGHTS).paths, source / HISTORY, source / TRAINED_IMAGES):
        shutil.copyfile(path, folder / path.name)
    ((role, base),) = config.sources().items()
    held = read_manifest(out).model.sources().get(role) if (out / CONFIG).exists() else None
    is_held = held and hash_source(held) == hash_source(base)
    moved = config.model_copy(update={role: held if is_held else hub.bundle(base, folder / "base" / role)})
    write_manifest(folder, CompanionManifest(kind=kind, model=moved), out)  # type: ignore[arg-type]
    last, name = read_json(source / HISTORY)[-1], Path(base).name if hub.is_local(base) else base
    use = "recognize" if kind == "recognizer" else "caption"
    return (
        f"## {kind.capitalize()}\n\nIn `{kind}/`, over `{name}`: {last['samples']:,} visits to {last['images']:,} "
        f"images. Use it with `deixis {use} IMAGE --model path/to/this/folder`.\n"
    )
