"""Safetensors files with a checksum. Files of format 1 have none."""

import hashlib
import json
import struct
from typing import IO

import numpy as np
import safetensors
import safetensors.numpy

from volery.common.spec import Columns
from volery.common.storage import Readable

CHECKSUM_KEY = "sha256"
_HEADER_SIZE = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000  # the library's own limit

Metadata = dict[str, str]


def encode(tensors: Columns, metadata: Metadata) -> bytes:
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    data = memoryview(safetensors.numpy.save(arrays))
    end = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(data)[0]
    # The library would write the metadata in a random order, and the same weights must give the same bytes.
    described = {"__metadata__": metadata | {CHECKSUM_KEY: _checksum(arrays, metadata)}}
    header = json.dumps(described | json.loads(bytes(data[_HEADER_SIZE.size : end])), separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([_HEADER_SIZE.pack(len(header)), header, data[end:]])


def read(file: Readable) -> tuple[Columns, Metadata]:
    """Raises OSError, or ValueError if it is damaged. Call `require_checksum` once the format is known."""
    with file.open("rb") as stream:
        metadata = _parse_metadata(stream)
        stream.seek(0)
        try:
            tensors = safetensors.numpy.load(stream.read())
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(str(error)) from error
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != _checksum(tensors, metadata):
        raise ValueError("its content does not match its checksum")
    return tensors, metadata


def require_checksum(metadata: Metadata, version: int) -> None:
    if version > 1 and CHECKSUM_KEY not in metadata:
        raise ValueError("its checksum is missing")


def read_metadata(file: Readable) -> Metadata:
    """Returns the metadata without verifying the checksum. Empty if this is not a readable safetensors file."""
    try:
        with file.open("rb") as stream:
            return _parse_metadata(stream)
    except (OSError, ValueError):
        return {}


def _parse_metadata(stream: IO[bytes]) -> Metadata:
    """Parses the header by hand, as safetensors reads metadata only from a path."""
    try:
        (size,) = _HEADER_SIZE.unpack(stream.read(_HEADER_SIZE.size))
        if size > _MAX_HEADER_BYTES:
            raise ValueError
        return dict(json.loads(stream.read(size)).get("__metadata__", {}))
    except (struct.error, ValueError, AttributeError, TypeError, RecursionError):
        raise ValueError("it has no safetensors header") from None


def _checksum(tensors: Columns, metadata: Metadata) -> str:
    """Hashes the tensors and metadata rather than the file's bytes, whose order is up to the library."""
    layouts = {name: [tensor.dtype.name, tensor.shape] for name, tensor in tensors.items()}
    described = {key: value for key, value in metadata.items() if key != CHECKSUM_KEY}
    digest = hashlib.sha256(json.dumps([described, layouts], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
