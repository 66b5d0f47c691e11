"""One job over a folder of images. Results are kept in a journal as they come, so the same command resumes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout
from PIL import Image

from deixis.data.export import ImageResult, to_coco
from deixis.data.images import IMAGE_SUFFIXES, list_images
from deixis.data.synthesis.journal import Journal
from deixis.model.checkpoint import CONFIG, WEIGHTS, find_model
from deixis.model.errors import DeixisError, blame
from deixis.model.files import atomic, hash_files
from deixis.model.grounded import GroundedModel
from deixis.model.image import load_image
from deixis.model.progress import progress_bar
from deixis.model.region import Region

# A journal's other keys are images' relative paths, which never start with a slash.
_SETTINGS, _WRITTEN = "/settings", "/written/"


def run_batch(source: Path, out: Path, model: str | None, job: partial[dict[str, Any]]) -> dict[str, Any]:
    """`source` is a folder or one image. `job` is a function of `jobs`, given all but its model and image.

    An image that cannot be read, or that the regions do not fit, is named among the problems and left out.
    """
    images, regions = _find_images(source), job.keywords.get("regions", [])
    settings = {"command": job.func.__name__, "model": _identify(model), **job.keywords}
    settings["regions"] = [_fingerprint(region) for region in regions]
    load_model = cache(lambda: GroundedModel.from_pretrained(model))
    with _journal_of(out, settings) as journal:
        stamps = {name: _stamp(path) for name, path in images.items()}
        waiting = [name for name in images if journal.entries.get(name, {}).get("stamp") != stamps[name]]
        resumed, problems = len(images) - len(waiting), {}
        for name in progress_bar(waiting, settings["command"], unit="image", total=len(images), initial=resumed):
            try:
                image = _load_fitting(images[name], regions)
            except DeixisError as error:
                problems[name] = str(error)
                continue
            result = job(load_model(), image)
            if not journal.entries:  # not before: settings that the model refuses must not bind the next attempt
                journal.add({"key": _SETTINGS, "settings": settings})
            journal.add({"key": name, "stamp": stamps[name], "result": {"file_name": name, **result}})
        if len(problems) == len(images):
            raise DeixisError(next(iter(problems.values())))
        results = [journal.entries[name]["result"] for name in images if name not in problems]
        _write(results, out, journal)
    return {"results": str(out), "images": len(results), "resumed": resumed, "problems": list(problems.values())}


def _find_images(source: Path) -> dict[str, Path]:
    if not source.is_dir():
        return {source.name: source}
    found = {path.relative_to(source).as_posix(): path for path in list_images(source)}
    if not (visible := {name: path for name, path in found.items() if "/." not in f"/{name}"}):
        raise DeixisError(f"{source}: it holds no image ({', '.join(IMAGE_SUFFIXES)})")
    return visible


def _stamp(path: Path) -> list[int]:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else []


def _identify(model: str | None) -> str:
    folder = find_model(model)
    return hash_files(sorted([*folder.rglob(CONFIG), *folder.rglob(f"{WEIGHTS}-*")]))


def _fingerprint(region: Region) -> str:
    return f"{region.kind} {region.data.shape} {region.snap} {xxhash.xxh3_64_hexdigest(region.data.tobytes())}"


def _load_fitting(path: Path, regions: Sequence[Region]) -> Image.Image:
    image = load_image(path)
    with blame(path):
        for region in regions:
            region.bounds(image.size)
    return image


@contextmanager
def _journal_of(out: Path, settings: dict[str, Any]) -> Iterator[Journal]:
    """`x.json` and `x.jsonl` share one, so the second form costs nothing."""
    path, taken = out.with_suffix(".deixis-journal"), f"{out} already exists; choose another --out or remove it"
    if out.exists() and not path.exists():
        raise DeixisError(taken)
    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise DeixisError(f"{out}: another command is writing it") from None
    with lock:
        journal = Journal(path, "key")
        earlier = journal.entries.get(_SETTINGS, {}).get("settings", settings)
        if changed := [name for name in earlier | settings if earlier.get(name) != settings.get(name)]:
            raise DeixisError(f"{out} was started with different {', '.join(changed)}; choose another --out")
        if out.exists() and _WRITTEN + hash_files([out]) not in journal.entries:
            raise DeixisError(f"{taken} (it has been changed since it was written)")
        try:
            yield journal
        finally:
            if not journal.entries:
                path.unlink()


def _write(results: list[ImageResult], out: Path, journal: Journal) -> None:
    documents = results if out.suffix.lower() == ".jsonl" else [to_coco(results)]
    with atomic(out) as draft:
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(document) + "\n" for document in documents)
        journal.add({"key": _WRITTEN + hash_files([draft])})
