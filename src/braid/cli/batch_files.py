"""The two JSON Lines files of `braid generate`."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from braid.errors import BraidError

_OPENING = b'{"line": '  # of every record


def read_lines(path: Path) -> dict[int, bytes]:
    """Those that are not blank, by number. One that is not UTF-8 is left to fail by itself."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BraidError(f"cannot read {path}: {error.strerror}") from None
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        raise BraidError(f"{path} is {encoding.upper()} text; save it as UTF-8")
    lines = (line.removeprefix(b"\xef\xbb\xbf").strip() for line in data.splitlines())
    return {number: line for number, line in enumerate(lines, 1) if line}


def _digest(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()[:16]


class Output:
    """Each record names its line of the input and a digest of it, so that a later run knows what is left."""

    def __init__(self, path: Path, file: BinaryIO, lines: dict[int, bytes]) -> None:
        self._path, self._file, self._lines = path, file, lines
        self.done: set[int] = set()
        self.errors: dict[int, str] = {}

    def resume(self) -> None:
        """Drops a record that was cut short, and the errors of lines that have been changed since."""
        self._file.seek(0)
        kept, is_changed = [], False
        for place, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)]):
                self._file.truncate(self._file.tell() - len(text))
            elif text.strip():
                holds = self._take(place, text)
                is_changed |= not holds
                kept += [text] * holds
        if is_changed:
            spare = self._path.with_name(f".{self._path.name}.{os.getpid()}")
            spare.write_bytes(b"".join(kept))
            shutil.copymode(self._path, spare)
            with spare.open("a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                spare.replace(self._path)
                os.dup2(file.fileno(), self._file.fileno())

    def _take(self, place: int, text: bytes) -> bool:
        """Whether the record still holds."""
        try:
            record = json.loads(text)
            number, digest, error = (
                int(record["line"]),
                record["digest"],
                record["error"] and str(record["error"]["message"]),
            )
        except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
            raise BraidError(
                f"{self._path}: line {place} is no result of braid generate; choose another --output"
            ) from None
        if digest != _digest(self._lines.get(number, b"")):
            if error:
                return False
            raise BraidError(
                f"{self._path} answers another line {number} than the input now has; choose another --output"
            )
        self._note(number, error)
        return True

    def _note(self, number: int, error: str | None) -> None:
        self.done.add(number)
        self.errors |= {number: error} if error else {}

    def write(self, number: int, result: dict[str, Any]) -> None:
        record = {"line": number, "digest": _digest(self._lines[number])} | result
        self._file.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._file.flush()
        self._note(number, result["error"] and result["error"]["message"])


@contextmanager
def open_output(path: Path, lines: dict[int, bytes]) -> Iterator[Output]:
    is_stream = path.exists() and not path.is_file()
    try:
        with path.open("ab" if is_stream else "a+b") as file:
            output = Output(path if is_stream else path.resolve(), file, lines)
            if not is_stream:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                output.resume()
            yield output
    except BlockingIOError:
        raise BraidError(f"another process is writing {path}") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BraidError(f"cannot write {path}: {error.strerror}") from None
