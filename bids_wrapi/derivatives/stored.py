"""Versioned JSON formats: header, migration and validation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from bids_wrapi import __version__
from bids_wrapi.array_types import Floats
from bids_wrapi.errors import DataError, MissingInputError

Record = TypeVar("Record", bound=msgspec.Struct)


@dataclass(frozen=True)
class StoredFormat(Generic[Record]):
    """A JSON file format that later releases must be able to read.

    Attributes
    ----------
    name
        The value of the file's `format` key.
    schema
        The content in the current version, without the header.
    migrations
        `migrations[i]` converts decoded JSON from version i + 1 to version i + 2.
    hint
        The last line of error messages: how to obtain such a file.
    """

    name: str
    schema: type[Record]
    migrations: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...]
    hint: str

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return len(self.migrations) + 1

    def serialize(self, record: Record) -> dict[str, Any]:
        """Return the header and `record` as built-in types, including any NumPy values."""
        header = {"format": self.name, "format_version": self.version, "written_by": __version__}
        return header | msgspec.to_builtins(record, enc_hook=lambda value: value.tolist())

    @contextmanager
    def open_record(self, path: Path) -> Iterator[Record]:
        """Yield the validated record. A failure to interpret it in the block is a `DataError`."""
        try:
            content = self._migrate(msgspec.json.decode(path.read_bytes()), path)
            yield msgspec.convert(content, self.schema, str_keys=True)
        except OSError as error:
            raise MissingInputError(
                f"Cannot read {error.filename or path}: {error.strerror}.\n{self.hint}"
            ) from error
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(
                f"{path} is damaged, or is not a {self.name} ({type(error).__name__}: "
                f"{str(error)[:200]}).\n{self.hint}"
            ) from error

    def _migrate(self, content: Any, path: Path) -> dict[str, Any]:
        """Check the header, and convert `content` to the current version."""
        if not isinstance(content, dict) or content.get("format") != self.name:
            raise DataError(f"{path} is not a {self.name}.\n{self.hint}")
        version = content["format_version"]
        if version < 1:
            raise ValueError(f"format_version is {version}")
        if version > self.version:
            raise DataError(
                f"{path} has format version {version}, from bids_wrapi "
                f"{content.get('written_by')}. This is bids_wrapi {__version__}, which reads "
                f"up to version {self.version}.\nUpgrade bids_wrapi."
            )
        for migrate in self.migrations[version - 1 :]:
            content = migrate(content)
        return content


def validate_array(key: str, values: np.ndarray | list[Any], *shape: int) -> Floats:
    """Convert stored values to an array, raising ValueError if it has another shape.

    Parameters
    ----------
    key
        The stored key, for the error message.
    values
        An array, which keeps its dtype, or nested lists, in which None becomes NaN.
    *shape
        The expected shape.
    """
    array = values if isinstance(values, np.ndarray) else np.array(values, float)
    # JSON writes a matrix without rows as [], which has lost its number of columns.
    if array.shape == (0,) and shape[0] == 0:
        return array.reshape(shape)
    if array.shape != shape:
        raise ValueError(f"{key} has shape {array.shape}, expected {shape}")
    return array
