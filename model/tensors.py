"""Named tensors in safetensors shards, written and read one at a time."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from deixis.model.errors import DeixisError

SHARD_BYTES = 2**30


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Holds one shard in memory at a time."""
    shard: dict[str, Tensor] = {}
    held = written = 0

    def flush() -> None:
        path = folder / f"{stem}-{written:05d}.safetensors"
        try:
            save_file(shard, path)
        except SafetensorError as error:
            raise DeixisError(f"{path}: {error}") from None
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors writes for the owner alone

    for name, tensor in tensors:
        shard[name] = tensor.detach().to("cpu", copy=True).contiguous()
        held += tensor.nbytes
        if held >= SHARD_BYTES:
            flush()
            shard, held, written = {}, 0, written + 1
    if shard:
        flush()


class TensorReader(Mapping[str, Tensor]):
    def __init__(self, folder: Path, stem: str) -> None:
        self.paths = sorted(folder.glob(f"{stem}-*.safetensors"))
        self._files = {}
        for path in self.paths:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise DeixisError(f"{path}: the file is damaged: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
