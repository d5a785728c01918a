"""Keeps the records of published models on disk, so that a worker's memory does not grow with their size."""

import os
import tempfile
from functools import cached_property
from typing import IO, NamedTuple


class _Location(NamedTuple):
    offset: int
    length: int


class Spool:
    """Byte strings by key, in one unnamed temporary file that is at most twice as large as they are together."""

    def __init__(self) -> None:
        self._locations: dict[str, _Location] = {}
        self._live_bytes = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def get_file_size(self) -> int:
        """Return the size of the file in bytes, including the space of removed values."""
        return self._file.seek(0, os.SEEK_END)

    def write(self, key: str, value: bytes) -> None:
        """Store `value`, replacing any earlier value of `key`."""
        self.remove(key)
        offset = self.get_file_size()
        self._locations[key] = _Location(offset, self._file.write(value))
        self._live_bytes += len(value)

    def read(self, key: str) -> bytes:
        """Return the value of `key`. Raises KeyError."""
        location = self._locations[key]
        self._file.seek(location.offset)
        return self._file.read(location.length)

    def remove(self, key: str) -> None:
        """Erase the value of `key`, if there is one."""
        location = self._locations.pop(key, None)
        if location is None:
            return
        # The value is overwritten at once, because a model's holdout set contains user data.
        self._file.seek(location.offset)
        self._file.write(bytes(location.length))
        self._live_bytes -= location.length
        if self.get_file_size() > 2 * self._live_bytes:
            self._compact_file()
        self._file.flush()

    def _compact_file(self) -> None:
        """Move the values to the start of the file. They are in offset order, so none overwrites an unread one."""
        end_offset = 0
        for key in self._locations:
            value = self.read(key)
            self._file.seek(end_offset)
            self._locations[key] = _Location(end_offset, self._file.write(value))
            end_offset += len(value)
        self._file.truncate(end_offset)
