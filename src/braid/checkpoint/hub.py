"""Downloads from the Hugging Face Hub: only the files that Braid reads, so never code or pickles."""

import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from braid.checkpoint.config import read_config
from braid.checkpoint.gguf.reader import SPLIT_SUFFIX, mtp_files
from braid.checkpoint.safetensors.folder import INDEX, LENGTH_BYTES, QUANTIZATION_FILES
from braid.errors import BraidError

logger = logging.getLogger("braid")

_TEXT_FILES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template)\.json|chat_template\.jinja"
)
_SHARD = re.compile(r"model[^/]*\.safetensors")
_DEFAULT_QUANTIZATION = "Q4_K_M"
_MAX_HEADER_BYTES = 32 * 2**20  # three times that of a GGUF file with 250,000 tokens
_PROBE_SECONDS = 10
_READ_SECONDS = 60


@dataclass(frozen=True)
class _Repository:
    """One revision of a model's repository, on the Hub or, offline, as far as it has been downloaded."""

    name: str
    revision: str | None
    files: list[str]
    is_offline: bool
    headers_into: Path | None  # the folder to fetch only the beginnings of files into

    def fetch(self, file: str) -> Path:
        if self.headers_into and not self.is_offline:
            return _fetch_header(self.name, file, self.revision, self.headers_into)
        return Path(hub.hf_hub_download(self.name, file, revision=self.revision, local_files_only=self.is_offline))


def download(
    repo: str, quantization: str | None, revision: str | None, weights: bool, headers_into: Path | None
) -> Path:
    """Downloads a model, and returns its folder or first GGUF file. Without a network, an earlier download serves.

    Without `weights`, only what holds the tokenizer is wanted.
    """
    try:
        repository = _open_repository(repo, revision, headers_into)
        if weights:
            has_folder = INDEX in repository.files or any(map(_SHARD.fullmatch, repository.files))
        else:
            has_folder = "tokenizer.json" in repository.files
        if quantization or not has_folder:
            return _download_gguf(repository, quantization, weights)
        return _download_folder(repository, weights)
    except BraidError:
        raise
    except Exception as error:
        advice = "check the name and the network, set HF_TOKEN for a private model, or give a downloaded copy's path"
        raise BraidError(
            f"{repo} is not a local path, and the Hub did not supply it ({_cause(error)}); {advice}"
        ) from None


def _open_repository(repo: str, revision: str | None, headers_into: Path | None) -> _Repository:
    is_offline = False
    try:
        # The listing alone would retry for half a minute.
        hub.get_session().head(hub.constants.ENDPOINT, timeout=_PROBE_SECONDS)
        files = hub.list_repo_files(repo, revision=revision)
    except Exception as error:  # which errors mean "no network" depends on the client's HTTP library
        files = _cached_files(repo, revision)
        if not files:
            raise
        is_offline = True
        logger.warning("using the downloaded copy of %s, since the Hub did not list it (%s)", repo, _cause(error))
    return _Repository(repo, revision, files, is_offline=is_offline, headers_into=headers_into)


def _download_gguf(repository: _Repository, quantization: str | None, weights: bool) -> Path:
    """Fetches the parts of one GGUF model and, with `weights`, the MTP head beside it. Returns the first part."""
    parts = choose_gguf(repository.name, repository.files, quantization)
    paths = [repository.fetch(part) for part in parts]
    if weights:
        heads = mtp_files(PurePosixPath(parts[0]), map(PurePosixPath, repository.files))
        if heads:
            repository.fetch(str(heads[0]))
    return paths[0]


def _download_folder(repository: _Repository, weights: bool) -> Path:
    """Fetches the configs, the tokenizer and, with `weights`, the safetensors files. Returns their folder."""
    if weights and "config.json" not in repository.files:
        raise BraidError(f"{repository.name} has no config.json")
    if repository.headers_into:
        text_files = ["config.json"]
    else:
        text_files = [file for file in repository.files if _TEXT_FILES.fullmatch(file)]
    paths = [repository.fetch(file) for file in text_files]
    if weights:
        _download_weights(repository)
    return paths[0].parent


def _download_weights(repository: _Repository) -> None:
    for file in QUANTIZATION_FILES:
        if file in repository.files:
            repository.fetch(file)
    shards = {file for file in repository.files if _SHARD.fullmatch(file)}
    if INDEX in repository.files:
        weight_map = read_config(repository.fetch(INDEX)).section("weight_map")
        listed = weight_map.values.values()
        shards |= {file for file in repository.files if file.endswith(".safetensors") and file in listed}
    for shard in sorted(shards):
        repository.fetch(shard)


def _fetch_header(repo: str, file: str, revision: str | None, folder: Path) -> Path:
    """Writes a sparse file of the real size, with only its beginning filled in, and returns its path."""
    url = hub.hf_hub_url(repo, file, revision=revision)
    num_bytes = _MAX_HEADER_BYTES
    if file.endswith(".safetensors"):
        beginning, _ = _first_bytes(url, LENGTH_BYTES)
        num_bytes = min(num_bytes, LENGTH_BYTES + int.from_bytes(beginning[:LENGTH_BYTES], "little"))
    header, file_size = _first_bytes(url, num_bytes)
    path = folder / Path(file).name
    path.write_bytes(header)
    os.truncate(path, file_size)
    return path


def _first_bytes(url: str, count: int) -> tuple[bytes, int]:
    """Returns the first `count` bytes of a file, or somewhat more, and the size of the whole file."""
    headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    data = bytearray()
    session = hub.get_session()
    with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=_READ_SECONDS) as response:
        hf_raise_for_status(response)
        for piece in response.iter_bytes():
            data += piece
            if len(data) >= count:  # a server may ignore the range
                break
        _, _, size_in_range = response.headers.get("Content-Range", "").partition("/")
        file_size = size_in_range or response.headers.get("Content-Length")
    return bytes(data), int(file_size or len(data))


def _cause(error: Exception) -> str:
    """Returns an error's type and the first line of its message."""
    lines = str(error).splitlines()
    first_line = lines[0] if lines else ""
    return f"{type(error).__name__}: {first_line}"


def _cached_files(repo: str, revision: str | None) -> list[str]:
    """Returns the names of the files of this revision that are in the Hub client's cache."""
    if not Path(hub.constants.HF_HUB_CACHE).is_dir():
        return []
    for cached_repo in hub.scan_cache_dir().repos:
        if cached_repo.repo_id != repo:
            continue
        for cached in cached_repo.revisions:
            if (revision or "main") in (*cached.refs, cached.commit_hash):
                return [file.file_path.relative_to(cached.snapshot_path).as_posix() for file in cached.files]
    return []


def choose_gguf(repo: str, names: Iterable[str], quantization: str | None) -> list[str]:
    """Returns the parts of the one model among these files whose name has the quantization's."""
    models = _gguf_models(names, with_heads="mtp-" in (quantization or ""))
    if not models:
        wanted = "GGUF file" if quantization else "safetensors or GGUF weights (pickled weights are never loaded)"
        raise BraidError(f"{repo} has no {wanted}")
    if quantization is None and len(models) == 1:
        return next(iter(models.values()))
    tag = quantization or _DEFAULT_QUANTIZATION
    # Q4_K must not match Q4_K_M, nor F16 BF16.
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}($|[-./])", re.IGNORECASE)
    matches = [model for model in models if pattern.search(model)]
    if not matches:
        raise BraidError(f"{repo} has no {tag} file; it has {', '.join(Path(model).name for model in models)}")
    chosen = min(matches, key=len)
    if len(matches) > 1:
        logger.warning("%s has several %s files; using %s", repo, tag, chosen)
    return models[chosen]


def _gguf_models(names: Iterable[str], with_heads: bool) -> dict[str, list[str]]:
    """Returns the parts of each GGUF model, by its name. Projectors and importance matrices are no models."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if not name.endswith(".gguf") or re.search(r"mmproj|imatrix\.", name):
            continue
        if with_heads or not re.search(r"(^|/)mtp-", name):
            model = SPLIT_SUFFIX.sub("", name).removesuffix(".gguf")
            models.setdefault(model, []).append(name)
    return models
