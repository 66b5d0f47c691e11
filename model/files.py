"""Reading JSON, and writing files and folders that appear whole or not at all."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from deixis.model.errors import DeixisError, blame
from deixis.model.limits import MAX_SETTINGS_BYTES, require_small

_DRAFT = ".draft-"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DeixisError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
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
    with blame(path):
        require_small(path, MAX_SETTINGS_BYTES)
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
        _sync(draft)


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
    if folder.exists() and (not folder.is_dir() or any(not one.name.startswith(_DRAFT) for one in folder.iterdir())):
        raise DeixisError(f"{folder} already exists and is not empty; choose another folder or remove it")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path`; what is written there is renamed to `path` if nothing fails."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DeixisError(f"{path}: cannot write it: {error.strerror}") from None
    finally:
        _remove(draft)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Like `atomic`, for a new folder, whose files reach the disk before it gets its name."""
    require_free(folder)
    remove_drafts(folder)
    with atomic(folder) as draft:
        draft.mkdir()
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            _sync(path)


def remove_folder(folder: Path) -> None:
    """If it exists. A kill midway leaves a draft, and never half of it under its name."""
    if folder.exists():
        shutil.rmtree(folder.rename(_draft_of(folder)))


def remove_drafts(folder: Path) -> None:
    """Delete what a killed process left half written in `folder`."""
    for draft in folder.glob(f"{_DRAFT}*"):
        _remove(draft)


def _draft_of(path: Path) -> Path:
    return path.with_name(f"{_DRAFT}{uuid.uuid4().hex[:8]}-{path.name}")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
