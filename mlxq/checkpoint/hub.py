"""From what a user typed to a folder on this machine, downloading only what is needed."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from mlxq.checkpoint import shards
from mlxq.checkpoint.jsonfile import read_json
from mlxq.checkpoint.progress import Progress, download_bar
from mlxq.errors import ArgumentError, CheckpointError, brief, warn

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Configs, manifests, tokenizers and templates. Never code.
_SUPPORT_FILE = re.compile(r"[^/.][^/]*\.(json|jinja|model|tiktoken)|(merges|vocab)\.txt")


def locate(
    path_or_hub_id: str | os.PathLike[str],
    revision: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """The model's folder. A path to a file in it stands for the folder."""
    text = os.fspath(path_or_hub_id)
    path = Path(os.path.expanduser(text))
    if text and os.path.exists(path):
        if revision is not None:
            raise ArgumentError(f"{path} is a local path, so it has no revisions. Leave that out.")
        return path if path.is_dir() else path.parent
    if not isinstance(path_or_hub_id, str) or not _HUB_ID.fullmatch(text):
        raise CheckpointError(
            f"{text or repr(text)} does not exist. "
            "Give the path of a model's folder, or a hub id such as owner/name."
        )
    return _download(text, revision, progress)


def peek_config(repo: str, revision: str | None) -> dict[str, Any]:
    """A hub model's config without its weights. Empty on any failure, which `locate` explains."""
    from huggingface_hub import hf_hub_download

    if not _HUB_ID.fullmatch(repo):
        return {}
    try:
        return read_json(Path(hf_hub_download(repo, "config.json", revision=revision)))
    except Exception:
        return {}


def _download(repo: str, revision: str | None, progress: Progress | None) -> Path:
    from huggingface_hub import errors

    try:
        return _fetch(repo, revision, progress)
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(
            f"{repo} has no revision {revision}. Give a branch, a tag or a commit that it has."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{repo} does not exist, as a folder here or as a model on the hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except Exception as error:
        # The hub's client passes on the exceptions of whichever HTTP library it uses.
        if type(error).__module__.startswith("mlxq."):
            raise
        if cached := _cached(repo, revision):
            if not isinstance(error, errors.OfflineModeIsEnabled):
                warn(f"{repo} cannot be fetched ({brief(error)}); using the cached copy.")
            return cached
        raise CheckpointError(
            f"{repo} does not exist as a folder here, and cannot be fetched from the hub "
            f"({brief(error)}). Check the spelling and the connection."
        ) from error


def _fetch(repo: str, revision: str | None, progress: Progress | None) -> Path:
    from huggingface_hub import HfApi, hf_hub_download, snapshot_download

    info = HfApi().model_info(repo, revision=revision)
    names = [sibling.rfilename for sibling in info.siblings or []]
    weights = shards.loose_weight_files(names)
    if index := shards.index_name(names):
        listed = shards.read_index(Path(hf_hub_download(repo, index, revision=revision)))
        weights = sorted(set(listed.values()).intersection(names)) or weights
    if not weights:
        raise shards.no_weights_error(repo, names)
    wanted = [*filter(_SUPPORT_FILE.fullmatch, names), *weights]
    patterns = [glob.escape(name) for name in wanted]
    bar = download_bar(progress) if progress else None
    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=bar))


def _cached(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repo, "config.json", revision=revision)
    except ValueError:  # not a valid hub id
        return None
    return Path(config).parent if isinstance(config, str) else None
