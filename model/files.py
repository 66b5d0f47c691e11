"""Reading JSON, and writing files and folders that appear whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from deixis.model.errors import DeixisError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DeixisError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise DeixisError(f"{path}: not valid JSON: {error}") from None


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except OSError as error:
        raise DeixisError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DeixisError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our own stored files, refusing those that a later release wrote."""
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise DeixisError(f"{path}: not written by Deixis (it has no format_version)")
    if version > newest:
        raise DeixisError(f"{path}: format version {version} is newer than this Deixis reads ({newest}); upgrade it")
    return content


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def hash_files(paths: Iterable[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                digest.update(block)
    return digest.hexdigest()


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DeixisError(f"{folder} already exists and is not empty; choose another folder or remove it")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path`; what is written there is renamed to `path` if nothing fails."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Like `atomic`, for a new folder, whose files reach the disk before it gets its name."""
    require_free(folder)
    with atomic(folder) as draft:
        draft.mkdir()
        yield draft
        for path in draft.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())


def remove_drafts(folder: Path) -> None:
    """Delete the half-written folders that a killed process left in `folder`."""
    for draft in folder.glob(".draft-*/"):
        shutil.rmtree(draft)
