"""Finds the GGUF model in a folder of downloads."""

from collections.abc import Iterable
from pathlib import Path

from braid.checkpoint.gguf.companions import is_companion
from braid.checkpoint.gguf.reader import SPLIT_SUFFIX, read_metadata
from braid.errors import BraidError

_OTHER_TYPES = ("adapter", "imatrix", "mmproj", "projector")  # values of general.type


def find_gguf(folder: Path) -> Path | None:
    """Returns the first file of the folder's one model, which may lie in a folder named after its quantization.

    Draft heads and projectors count only if there is nothing else.
    """
    own = _first_parts(folder, "*.gguf")
    files = _models_among(own) or _models_among(_first_parts(folder, "*/*.gguf")) or own
    if len(files) > 1:
        names = ", ".join(str(file.relative_to(folder)) for file in files)
        raise BraidError(f"{folder} holds several models; name one of {names}")
    return files[0] if files else None


def _first_parts(folder: Path, pattern: str) -> list[Path]:
    """Returns one file of each model. Hidden ones belong to downloaders and file managers."""
    firsts: dict[str, Path] = {}
    for file in sorted(folder.glob(pattern)):
        if not any(part.startswith(".") for part in file.relative_to(folder).parts):
            firsts.setdefault(SPLIT_SUFFIX.sub("", str(file)), file)
    return list(firsts.values())


def _models_among(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if not is_companion(file) and not _says_it_is_no_model(file)]


def _says_it_is_no_model(file: Path) -> bool:
    try:
        values = read_metadata(file).values
    except BraidError:  # which is raised again if the file is opened
        return False
    return values.get("general.architecture") == "clip" or values.get("general.type") in _OTHER_TYPES
