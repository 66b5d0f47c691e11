"""Uploading a release to a model hub: Hugging Face's, or the one that HF_ENDPOINT names."""

from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import HFValidationError, validate_repo_id

from deixis.model.checkpoint import CONFIG, read_manifest
from deixis.model.errors import DeixisError


def check_name(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise DeixisError(f"{repository!r} is not a hub id; write OWNER/NAME") from None


def push(release: Path, repository: str, public: bool = False, replace: bool = False) -> dict[str, str]:
    """A new repository is private unless `public`. One that has files is refused, unless `replace` removes them.

    Gives its address, and the `source` that loads this very commit.
    """
    check_name(repository)
    if not all((release / name).exists() for name in (CONFIG, "README.md", "tokenizer")):
        raise DeixisError(f"{release}: not a release; for a run, add --out to write one first")
    read_manifest(release)  # refuses base models that lie outside the folder
    api = HfApi()
    try:
        created = api.create_repo(repository, private=not public, exist_ok=True)
        if not replace and set(api.list_repo_files(created.repo_id)) - {".gitattributes"}:
            raise DeixisError(f"{repository} already has files; choose another name, or add --replace to remove them")
        commit = api.upload_folder(
            repo_id=created.repo_id,
            folder_path=release,
            commit_message="Upload a Deixis release",
            ignore_patterns=[".*", "*/.*"],
            delete_patterns="*" if replace else None,
        )
    except DeixisError:
        raise
    except Exception as error:  # the hub's client, its HTTP library and its uploader each raise kinds of their own
        refused = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
        cause = "the hub wants a token that may write there (`hf auth login`)" if refused else str(error).strip()
        again = f"deixis release {release} --push {repository}" + " --public" * public + " --replace" * replace
        raise DeixisError(f"cannot push to {repository}: {' '.join(cause.split())}. To try again: {again}") from None
    return {"url": str(created), "source": f"{created.repo_id}@{commit.oid}"}
