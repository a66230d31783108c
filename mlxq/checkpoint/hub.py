"""From what a user typed to a model on this machine, downloading only what is needed."""

import glob
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from mlxq.checkpoint import shards
from mlxq.checkpoint.folder import model_in
from mlxq.checkpoint.gguf import files as gguf_files
from mlxq.checkpoint.jsonfile import read_json
from mlxq.checkpoint.progress import Progress, download_bar
from mlxq.errors import ArgumentError, CheckpointError, brief, warn

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Configs, manifests, tokenizers and templates. Never code.
_SUPPORT_FILE = re.compile(r"[^/.][^/]*\.(json|jinja|model|tiktoken)|(merges|vocab)\.txt")

Fetch = Callable[[str, str | None], Path]  # from a hub id and its tag


def locate(
    path_or_hub_id: str | os.PathLike[str],
    revision: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """The model's folder, or its GGUF file. A path to any other file stands for its folder."""
    return find(path_or_hub_id, revision, lambda repo, tag: _fetch(repo, tag, revision, progress))


def find(path_or_hub_id: str | os.PathLike[str], revision: str | None, fetch: Fetch) -> Path:
    """The same, with `fetch` to bring a hub model here."""
    text, tag = split_tag(os.fspath(path_or_hub_id))
    path = Path(os.path.expanduser(text))
    if text and os.path.exists(path):
        if revision is not None:
            raise ArgumentError(f"{path} is a local path, so it has no revisions. Leave that out.")
        if tag is None and gguf_files.is_gguf(path):
            return path
        return model_in(path if path.is_dir() else path.parent, tag)
    if not isinstance(path_or_hub_id, str) or not _HUB_ID.fullmatch(text):
        raise CheckpointError(
            f"{text or repr(text)} does not exist. "
            "Give the path of a model's folder or GGUF file, or a hub id such as owner/name."
        )
    return _download(text, tag, revision, fetch)


def split_tag(text: str) -> tuple[str, str | None]:
    """Of owner/name:Q4_K_M, the place and the tag. A path that exists may have colons."""
    place, _, tag = text.rpartition(":")
    return (
        (place, tag)
        if place and tag and not os.path.exists(os.path.expanduser(text))
        else (text, None)
    )


def gguf_parts(repo: str, names: Collection[str], tag: str | None) -> list[str]:
    """The GGUF files that are meant among a hub model's. Empty if its other weights are."""
    if tag is None and (
        shards.is_complete_without_gguf(names) or not gguf_files.models_among(names)
    ):
        return []
    parts = gguf_files.parts_of(gguf_files.choose(repo, names, tag))
    gguf_files.require_parts(repo, parts, names)
    return parts


def peek_config(repo: str, revision: str | None) -> dict[str, Any]:
    """A hub model's config without its weights. Empty on any failure, which `locate` explains."""
    from huggingface_hub import hf_hub_download

    if not _HUB_ID.fullmatch(repo):
        return {}
    try:
        return read_json(Path(hf_hub_download(repo, "config.json", revision=revision)))
    except Exception:
        return {}


def _download(repo: str, tag: str | None, revision: str | None, fetch: Fetch) -> Path:
    from huggingface_hub import errors

    try:
        return fetch(repo, tag)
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
        if cached := _cached(repo, tag, revision):
            if not isinstance(error, errors.OfflineModeIsEnabled):
                warn(f"{repo} cannot be fetched ({brief(error)}); using the cached copy.")
            return cached
        raise CheckpointError(
            f"{repo} does not exist as a folder here, and cannot be fetched from the hub "
            f"({brief(error)}). Check the spelling and the connection."
        ) from error


def _fetch(repo: str, tag: str | None, revision: str | None, progress: Progress | None) -> Path:
    from huggingface_hub import HfApi, snapshot_download

    info = HfApi().model_info(repo, revision=revision)
    names = [sibling.rfilename for sibling in info.siblings or []]
    parts = gguf_parts(repo, names, tag)
    patterns = [glob.escape(name) for name in parts or _folder_files(repo, revision, names)]
    bar = download_bar(progress) if progress else None
    folder = snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=bar)
    return Path(folder, *parts[:1])


def _folder_files(repo: str, revision: str | None, names: Collection[str]) -> list[str]:
    from huggingface_hub import hf_hub_download

    def fetched(index: str) -> Path:
        return Path(hf_hub_download(repo, index, revision=revision))

    return [*filter(_SUPPORT_FILE.fullmatch, names), *weight_files(repo, names, fetched)]


def weight_files(repo: str, names: Collection[str], fetched: Callable[[str], Path]) -> list[str]:
    weights = shards.loose_weight_files(names)
    if index := shards.index_name(names):
        listed = shards.read_index(fetched(index))
        weights = sorted(set(listed.values()).intersection(names)) or weights
    if not weights:
        raise shards.no_weights_error(repo, names)
    return weights


def _cached(repo: str, tag: str | None, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        # Asking for no file finds the revision's folder, however little of it was fetched.
        folder = Path(
            snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
        )
    except (OSError, ValueError):  # not cached, or not a valid hub id
        return None
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    if tag is not None and not gguf_files.matching(gguf_files.models_among(names), tag):
        return None
    parts = gguf_parts(repo, names, tag)
    return folder.joinpath(*parts[:1]) if parts or "config.json" in names else None
