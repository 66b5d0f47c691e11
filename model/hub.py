"""Base models: pinned on the hub, or in a local folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import HFValidationError, validate_repo_id
from safetensors import SafetensorError

from deixis.model.errors import DeixisError

RANDOM_WEIGHTS = "deixis_random_weights"  # in a configuration that comes with none


def is_local(source: str) -> bool:
    """Whether a pinned source is a path. No hub id starts like one."""
    return source.startswith(".") or Path(source).is_absolute()


def split_revision(source: str) -> tuple[str, str | None]:
    name, _, revision = (source, "", "") if is_local(source) else source.partition("@")
    return name, revision or None


def pin(source: str) -> str:
    """An absolute path, or a hub id with the commit that it stands for today."""
    path = Path(source).expanduser()
    if path.exists():
        return str(path.resolve())
    with fetching(source):
        name, revision = split_revision(source)
        return f"{name}@{Path(hf_hub_download(name, 'config.json', revision=revision)).parent.name}"


def locate(source: str, folder: Path, root: Path | None) -> str:
    """A source that a stored file in `folder` names: a hub id, or else an absolute path, which must lie in `root`."""
    if not is_local(source):
        try:
            validate_repo_id(split_revision(source)[0])
        except HFValidationError:
            raise DeixisError(f"{folder}: {source!r} is neither a hub id nor a path that starts with ./") from None
        return source
    path = (folder / source).resolve()
    # In the hub's cache, a snapshot's files are links to its repository's blobs.
    root = root and (root.resolve().parents[1] if root.resolve().parent.name == "snapshots" else root.resolve())
    if root and not all(one.resolve().is_relative_to(root) for one in (path, *path.rglob("*"))):
        raise DeixisError(f"{folder}: the model {source} lies outside it, or holds a link that leads outside")
    return str(path)


def bundle(source: str, destination: Path) -> str:
    """Copy a local base model to `destination` and give its new path. A hub model stays where it is."""
    if not is_local(source):
        return source
    destination.parent.mkdir(parents=True, exist_ok=True)
    if Path(source).is_dir():
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns(".*"))
    else:
        shutil.copyfile(source, destination)
    return str(destination)


def load(kind: Any, source: str, **options: Any) -> Any:
    """`kind.from_pretrained`, never running code that comes with the files."""
    name, revision = split_revision(source)
    with fetching(source):
        return kind.from_pretrained(name, revision=revision, trust_remote_code=False, **options)


def load_model(kind: Any, source: str, dtype: torch.dtype, **options: Any) -> Any:
    config = options.get("config") or load(transformers.AutoConfig, source)
    if getattr(config, RANDOM_WEIGHTS, False):
        return _with_random_weights(kind, config, dtype)
    model, report = load(kind, source, dtype=dtype, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise DeixisError(f"{source}: tensors are missing, among them {sorted(report['missing_keys'])[0]}")
    return model


def _with_random_weights(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    # A CPU would take minutes to draw seven billion numbers.
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with torch.random.fork_rng(gpus), torch.device("cuda" if gpus else "cpu"), quiet_transformers():
        torch.manual_seed(0)
        return (kind.from_config if hasattr(kind, "from_config") else kind._from_config)(config, dtype=dtype).eval()


@contextmanager
def fetching(source: str) -> Iterator[None]:
    """Name the model when it cannot be had, and hold back transformers' notes on loading it."""
    if is_local(source) and not Path(source).exists():
        raise DeixisError(f"{source}: no such file or folder")
    with quiet_transformers():
        try:
            yield
        except UnpicklingError:
            raise DeixisError(f"{source}: its weights are a pickle that holds more than tensors") from None
        except (OSError, ValueError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise DeixisError(f"cannot load the model {source!r} from a folder or the hub: {cause}") from None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
