"""An evaluation's folder: what it was started with, its result, and comparing two of them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from deixis.eval.statistics import Estimate, interval
from deixis.model.errors import DeixisError
from deixis.model.files import read_versioned_json, require_free, write_json

FORMAT_VERSION = 1
DEFAULT_ROOT = Path("out/eval")
MARKER, RESULT, RESAMPLED, ANSWERS = "evaluation.json", "result.json", "resampled.json", "answers.jsonl"
WHOLE = ""  # in place of a split's name
Result = dict[str, Any]


@contextmanager
def claim(folder: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Make `folder`, or go on in it if `identity`, which is all that answers depend on, is the same."""
    identity = {"format_version": FORMAT_VERSION, **identity}
    if not (folder / MARKER).exists():
        require_free(folder)
        write_json(folder / MARKER, identity)
    stored = read_versioned_json(folder / MARKER, FORMAT_VERSION)
    if changed := [name.replace("_", " ") for name in stored | identity if stored.get(name) != identity.get(name)]:
        raise DeixisError(f"{folder} holds an evaluation with another {', '.join(changed)}; choose another --out")
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise DeixisError(f"{folder}: another evaluation is writing to this folder") from None
    try:
        yield
    finally:
        lock.release()


def figures(estimates: Mapping[str, Estimate]) -> Result:
    """Each metric as a plain number, beside `intervals` and `counts`."""
    return {name: one.value for name, one in estimates.items()} | {
        "intervals": {name: interval(one.resampled) for name, one in estimates.items()},
        "counts": {name: one.count for name, one in estimates.items()},
    }


def write_result(folder: Path, result: Result, estimates: Mapping[str, Mapping[str, Estimate]]) -> None:
    """`estimates` are by split, `WHOLE` among them."""
    resampled = {
        split: {name: [None if np.isnan(v) else v for v in one.resampled.tolist()] for name, one in some.items()}
        for split, some in estimates.items()
    }
    (folder / RESULT).unlink(missing_ok=True)  # a result never lies beside another's resamples
    write_json(folder / RESAMPLED, {"format_version": FORMAT_VERSION, "splits": resampled})
    write_json(folder / RESULT, result)


def read_result(path: Path) -> Result:
    """From an evaluation's folder, or its result file."""
    if not (_folder(path) / MARKER).exists() or not (_folder(path) / RESULT).exists():
        raise DeixisError(f"{path}: not the folder of a finished `deixis eval`")
    return read_versioned_json(_folder(path) / RESULT, FORMAT_VERSION)


def find_results(checkpoint: str, roots: Iterable[Path]) -> list[Result]:
    """Those under `roots` of the checkpoint with this hash; of several on the same questions, the newest."""
    paths = [marker.with_name(RESULT) for root in roots for marker in root.rglob(MARKER)]
    results = map(read_result, sorted(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime))
    own = (one for one in results if one["hashes"].get("checkpoint") == checkpoint)
    newest = {(one["benchmark"], one["hashes"]["data"], repr(one["options"])): one for one in own}
    return [newest[key] for key in sorted(newest)]


def compare(first: Path, second: Path) -> Result:
    """The second minus the first. Both drew the same resamples of images, so their differences are paired."""
    old, new = read_result(first), read_result(second)
    if (old["benchmark"], old["hashes"]["data"]) != (new["benchmark"], new["hashes"]["data"]):
        raise DeixisError(f"{first} and {second} are not the same benchmark on the same questions and labels")
    before, after = (read_versioned_json(_folder(one) / RESAMPLED, FORMAT_VERSION)["splits"] for one in (first, second))

    def differences(split: str) -> Result:
        was, now = (one if split == WHOLE else one["splits"][split] for one in (old, new))
        estimates = {
            name: Estimate(
                now[name] - was[name],
                now["counts"][name],
                np.array(after[split][name], float) - np.array(before[split][name], float),
            )
            for name in was["counts"]
            if name in now["counts"]
        }
        sides = {side: {name: one[name] for name in estimates} for side, one in (("first", was), ("second", now))}
        return figures(estimates) | sides | {"samples": now["samples"], "images": now["images"]}

    options = old["options"] | new["options"]
    timed = old.get("seconds") and new.get("seconds")
    return {
        "benchmark": old["benchmark"],
        **differences(WHOLE),
        "splits": {split: differences(split) for split in old["splits"]},
        "models": [old["model"], new["model"]],
        "changed_options": [name for name in options if old["options"].get(name) != new["options"].get(name)],
        "speed_ratio": old["seconds"] / new["seconds"] if timed else None,
    }


def table(result: Result) -> list[list[str]]:
    """A header, then a row for each metric of the whole and of each split."""
    rows = [["Split", "Metric", "Value", "95% interval", "Cases"]]
    for split, some in {"all": result, **result["splits"]}.items():
        for name, (low, high) in some["intervals"].items():
            rows.append([split, name, f"{some[name]:.3f}", f"{low:.3f} to {high:.3f}", f"{some['counts'][name]:,}"])
    return rows if result["splits"] else [row[1:] for row in rows]


def sample_line(result: Result) -> str:
    line = f"{result['samples']:,} questions on {result['images']:,} images"
    line += f"; {result['missing']:,} answers are missing and {result['unparsable']:,} unparsable."
    if result.get("unmatched"):
        line += f" {result['unmatched']:,} answers belong to no question."
    if result.get("trained_images"):
        line += f" The checkpoint trained on {result['trained_images']:,} of these images, which flatters it."
    if result.get("skipped_images"):
        line += f" {result['skipped_images']:,} more images were left out, as the checkpoint trained on them."
    return line


def _folder(path: Path) -> Path:
    return path.parent if path.is_file() else path
