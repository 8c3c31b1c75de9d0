"""Tells a file that is not what its name says from one that is damaged."""

import glob
import os
from pathlib import Path

from braid.errors import BraidError

UNFINISHED = "an unfinished download?"
_PARTIAL_SUFFIXES = (".incomplete", ".part", ".partial", ".crdownload", ".aria2")


def why_missing(path: Path, pattern: str | None = None) -> str:
    """A remark for an error, if there is any. The pattern is of names in the path, if that is a folder."""
    folder, names = (path, pattern) if pattern else (path.parent, glob.escape(path.name))
    try:
        partial = [each.name for suffix in _PARTIAL_SUFFIXES for each in folder.glob(names + suffix)]
        if path.is_symlink() and not path.exists():
            return f" (it links to {os.readlink(path)}, which does not exist: {UNFINISHED})"
    except (OSError, ValueError):
        return ""
    return f" ({partial[0]} is there, so its download is unfinished)" if partial else ""


def unreadable(path: Path, error: OSError) -> BraidError:
    return BraidError(f"cannot read {path}: {error.strerror}{why_missing(path)}")


def check_beginning(path: Path, beginning: bytes) -> None:
    if beginning.startswith(b"version https://git-lfs"):
        raise BraidError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")
    if beginning.lstrip().lower().startswith((b"<!doctype html", b"<html")) and path.suffix in (
        ".json",
        ".gguf",
        ".safetensors",
    ):
        raise BraidError(f"{path} is a web page, not the file itself; download it from its `resolve` address")
    if beginning and not beginning.strip(b"\0"):
        raise BraidError(f"{path} begins with zeros ({UNFINISHED})")


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with any line ending as a newline."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeDecodeError:
        raise BraidError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    check_beginning(path, text[:64].encode())
    return text
