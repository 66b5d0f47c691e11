"""Fetching the public sets that the recipes name. An interrupted download goes on where it stopped."""

import http.client
import shutil
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

from deixis.model.errors import DeixisError
from deixis.model.progress import progress_bar

_COCO = "http://images.cocodataset.org"
_REFER = "https://web.archive.org/web/20220413012904id_/https://bvisionweb1.cs.unc.edu/licheng/referit/data"
_GENOME = "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset"
_GENOME_IMAGES = "https://cs.stanford.edu/people/rak248/VG_100K_2"

# Each set's files, which are unpacked into a folder of its name.
SETS = {
    "coco": [
        f"{_COCO}/annotations/annotations_trainval2017.zip",
        f"{_COCO}/zips/val2017.zip",
        f"{_COCO}/zips/train2017.zip",
    ],
    "refcoco": [f"{_REFER}/{name}.zip" for name in ("refcoco", "refcoco+", "refcocog")],
    "visual-genome": [
        f"{_GENOME}/image_data.json.zip",
        f"{_GENOME}/region_descriptions.json.zip",
        f"{_GENOME_IMAGES}/images.zip",
        f"{_GENOME_IMAGES}/images2.zip",
    ],
    "llava-instruct": [
        "https://huggingface.co/datasets/liuhaotian/LLaVA-Instruct-150K/resolve/main/llava_instruct_150k.json"
    ],
}
_ATTEMPTS = 5
_BLOCK = 1 << 20


def download_set(name: str, root: Path, mirror: str | None = None) -> Path:
    """A `mirror` serves each file as MIRROR/SET/FILE."""
    folder = root / name
    for url in SETS[name]:
        file = url.rpartition("/")[2]
        partial, done = folder / ".download" / file, folder / ".download" / f"{file}.done"
        if not done.exists():
            partial.parent.mkdir(parents=True, exist_ok=True)
            _fetch(f"{mirror.rstrip('/')}/{name}/{file}" if mirror else url, partial)
            _unpack(partial, folder)
            done.touch()
            partial.unlink(missing_ok=True)
    return folder


def _fetch(url: str, partial: Path) -> None:
    cause = ""
    for _ in range(_ATTEMPTS):
        try:
            if _fetch_rest(url, partial):
                return
            cause = "the connection closed early"
        except urllib.error.HTTPError as error:
            cause = f"{error.code} {error.reason}"
            if error.code < 500:
                break
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            cause = str(error)
    raise DeixisError(f"{url}: {cause}. What has arrived is kept, and the same command goes on from there")


def _fetch_rest(url: str, partial: Path) -> bool:
    """Whether the file is now whole."""
    version = partial.with_name(f"{partial.name}.version")
    have = partial.stat().st_size if partial.exists() and version.exists() else 0
    # If-Range restarts a file that has changed. One byte is asked for twice, so that the range is never empty.
    start = max(0, have - 1) if have and version.read_text() else 0
    headers = {"Range": f"bytes={start}-", "If-Range": version.read_text()} if start else {}
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=60) as response:
        start = start if response.status == 206 else 0
        length = response.headers.get("Content-Length")
        total = start + int(length) if length else None
        with (
            partial.open("ab") as file,
            progress_bar(None, partial.name, total=total, initial=start, unit="B", unit_scale=True) as bar,
        ):
            file.truncate(start)
            version.write_text(response.headers.get("ETag") or response.headers.get("Last-Modified") or "")
            while block := response.read1(_BLOCK):
                file.write(block)
                bar.update(len(block))
    return total in (None, partial.stat().st_size)


def _unpack(file: Path, folder: Path) -> None:
    if file.suffix != ".zip":
        shutil.move(file, folder / file.name)
        return
    try:
        with zipfile.ZipFile(file) as archive:
            archive.extractall(folder)  # it keeps every name inside `folder`, and checks each member's CRC
    except zipfile.BadZipFile as error:
        file.unlink()
        raise DeixisError(f"{file.name} arrived damaged ({error}); the same command fetches it again") from None
