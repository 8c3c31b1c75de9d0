"""Downloads from the Hugging Face Hub: only the files that Braid reads, so never code or pickles."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from braid.checkpoint.config import read_config
from braid.checkpoint.gguf.reader import SPLIT_SUFFIX, mtp_files
from braid.checkpoint.safetensors.folder import INDEX, QUANTIZATION_FILES
from braid.errors import BraidError

logger = logging.getLogger("braid")

_TEXT_FILES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template)\.json|chat_template\.jinja"
)
_DEFAULT_QUANTIZATION = "Q4_K_M"
_MAX_HEADER_BYTES = 32 * 2**20  # three times that of a GGUF file with 250,000 tokens


def download(
    repo: str, quantization: str | None, revision: str | None, weights: bool, headers_into: Path | None
) -> Path:
    """The model's folder or first GGUF file. Without a network, an earlier download serves."""
    try:
        try:
            hub.get_session().head(hub.constants.ENDPOINT, timeout=10)  # the listing would retry for half a minute
            names, offline = hub.list_repo_files(repo, revision=revision), False
        except Exception as error:  # which errors mean "no network" depends on the client's HTTP library
            names, offline = _cached_files(repo, revision), True
            if not names:
                raise
            logger.warning("using the downloaded copy of %s, since the Hub did not list it (%s)", repo, _cause(error))

        def fetch_one(name: str) -> Path:
            if headers_into and not offline:
                return _fetch_header(repo, name, revision, headers_into)
            return Path(hub.hf_hub_download(repo, name, revision=revision, local_files_only=offline))

        def fetch(wanted: Iterable[str]) -> list[Path]:
            return list(map(fetch_one, wanted))

        shards = {name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)}
        has_folder = (shards or INDEX in names) if weights else "tokenizer.json" in names
        if quantization or not has_folder:
            parts = choose_gguf(repo, names, quantization)
            heads = mtp_files(PurePosixPath(parts[0]), map(PurePosixPath, names)) if weights else []
            return fetch([*parts, *map(str, heads[:1])])[0]
        if "config.json" not in names and weights:
            raise BraidError(f"{repo} has no config.json")
        folder = fetch(["config.json"] if headers_into else filter(_TEXT_FILES.fullmatch, names))[0].parent
        if weights:
            fetch(name for name in QUANTIZATION_FILES if name in names)
            if INDEX in names:
                listed = read_config(fetch([INDEX])[0]).section("weight_map").values.values()
                shards |= {name for name in names if name.endswith(".safetensors") and name in listed}
            fetch(sorted(shards))
        return folder
    except BraidError:
        raise
    except Exception as error:
        advice = "check the name and the network, set HF_TOKEN for a private model, or give a downloaded copy's path"
        raise BraidError(
            f"{repo} is not a local path, and the Hub did not supply it ({_cause(error)}); {advice}"
        ) from None


def _fetch_header(repo: str, name: str, revision: str | None, folder: Path) -> Path:
    """A sparse file of the real size, with only its beginning filled in."""
    url, path = hub.hf_hub_url(repo, name, revision=revision), folder / Path(name).name

    def first_bytes(count: int) -> tuple[bytes, int]:
        headers, data = (
            build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"},
            bytearray(),
        )
        with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
            hf_raise_for_status(response)
            for piece in response.iter_bytes():
                data += piece
                if len(data) >= count:  # a server may ignore the range
                    break
            size = response.headers.get("Content-Range", "").partition("/")[2] or response.headers.get("Content-Length")
        return bytes(data), int(size or len(data))

    length = 8 + int.from_bytes(first_bytes(8)[0][:8], "little") if name.endswith(".safetensors") else _MAX_HEADER_BYTES
    data, size = first_bytes(min(length, _MAX_HEADER_BYTES))
    path.write_bytes(data)
    os.truncate(path, size)
    return path


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"


def _cached_files(repo: str, revision: str | None) -> list[str]:
    repos = hub.scan_cache_dir().repos if Path(hub.constants.HF_HUB_CACHE).is_dir() else ()
    for snapshot in (snapshot for each in repos if each.repo_id == repo for snapshot in each.revisions):
        if (revision or "main") in (*snapshot.refs, snapshot.commit_hash):
            return [file.file_path.relative_to(snapshot.snapshot_path).as_posix() for file in snapshot.files]
    return []


def choose_gguf(repo: str, names: Iterable[str], quantization: str | None) -> list[str]:
    """The parts of the one model whose name has the quantization's."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        is_unasked_head = re.search(r"(^|/)mtp-", name) and "mtp-" not in (quantization or "")
        if name.endswith(".gguf") and not is_unasked_head and not re.search(r"mmproj|imatrix\.", name):
            models.setdefault(SPLIT_SUFFIX.sub("", name).removesuffix(".gguf"), []).append(name)
    if not models:
        wanted = "GGUF file" if quantization else "safetensors or GGUF weights (pickled weights are never loaded)"
        raise BraidError(f"{repo} has no {wanted}")
    if quantization is None and len(models) == 1:
        return next(iter(models.values()))
    tag = quantization or _DEFAULT_QUANTIZATION
    # Q4_K must not match Q4_K_M, nor F16 BF16.
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}($|[-./])", re.IGNORECASE)
    if not (matches := [model for model in models if pattern.search(model)]):
        raise BraidError(f"{repo} has no {tag} file; it has {', '.join(Path(model).name for model in models)}")
    chosen = min(matches, key=len)
    if len(matches) > 1:
        logger.warning("%s has several %s files; using %s", repo, tag, chosen)
    return models[chosen]
