"""Tells a file that is not what its name says from one that is damaged."""

import glob
import os
from pathlib import Path

from braid.errors import BraidError

UNFINISHED = "an unfinished download?"
BEGINNING_BYTES = 64  # enough for `check_beginning`

_PARTIAL_SUFFIXES = (".incomplete", ".part", ".partial", ".crdownload", ".aria2")
_NEVER_WEB_PAGES = (".json", ".gguf", ".safetensors")


def why_missing(path: Path, pattern: str | None = None) -> str:
    """Returns a remark on why a file is missing, to end an error with, or an empty string.

    With a pattern, the path is a folder, and what is missing is any file in it whose name matches.
    """
    if pattern:
        folder = path
    else:
        folder = path.parent
        pattern = glob.escape(path.name)
    try:
        partial = [file for suffix in _PARTIAL_SUFFIXES for file in folder.glob(pattern + suffix)]
        if path.is_symlink() and not path.exists():
            return f" (it links to {os.readlink(path)}, which does not exist: {UNFINISHED})"
    except (OSError, ValueError):
        return ""
    if partial:
        return f" ({partial[0].name} is there, so its download is unfinished)"
    return ""


def unreadable(path: Path, error: OSError) -> BraidError:
    """Returns the error to raise for a file that could not be opened or read."""
    return BraidError(f"cannot read {path}: {error.strerror}{why_missing(path)}")


def check_beginning(path: Path, beginning: bytes) -> None:
    """Refuses a file whose first bytes show that a download left something else in its place."""
    if beginning.startswith(b"version https://git-lfs"):
        raise BraidError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")
    is_web_page = beginning.lstrip().lower().startswith((b"<!doctype html", b"<html"))
    if is_web_page and path.suffix in _NEVER_WEB_PAGES:
        raise BraidError(f"{path} is a web page, not the file itself; download it from its `resolve` address")
    if beginning and not beginning.strip(b"\0"):
        raise BraidError(f"{path} begins with zeros ({UNFINISHED})")


def read_text(path: Path) -> str:
    """Returns a file's text without a byte-order mark, and with any line ending as a newline."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeDecodeError:
        raise BraidError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    check_beginning(path, text[:BEGINNING_BYTES].encode())
    return text
