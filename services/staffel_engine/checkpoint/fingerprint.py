"""Hashes a model's content, so that workers share KV blocks only if their weights agree."""

import hashlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from staffel_engine.checkpoint.compressed_file import CompressedFile
from staffel_engine.checkpoint.rounding import REVISION
from staffel_engine.checkpoint.weight_files import is_compressed, weight_files
from staffel_engine.config.errors import CheckpointError


def fingerprint(folder: Path, cache_dir: Path, quantize: str = "none") -> bytes:
    """SHA-256 over the digests of config.json and the weight files, wherever the folder is.

    A compressed file counts as its source. The digests of plain ones are kept in `cache_dir`. A
    damaged or unwritable cache only costs time. Weights that are quantised at load count as others.
    """
    try:
        digests = [file_digest(folder / "config.json")]
        with ThreadPoolExecutor(thread_name_prefix="digest") as threads:
            digests += threads.map(
                partial(_cached_digest, cache_dir=cache_dir), weight_files(folder)
            )
    except OSError as error:
        raise CheckpointError(
            f"cannot read {error.filename or folder}: {error.strerror}"
        ) from error
    if quantize != "none":
        digests.append(f"{quantize} {REVISION}".encode())
    return hashlib.sha256(b"".join(digests)).digest()


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _cached_digest(path: Path, cache_dir: Path) -> bytes:
    if is_compressed(path):
        return CompressedFile(path).source_digest
    status = path.stat()
    # A tool can put the modification time back, but not the change time.
    identity = (
        path.resolve(),
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
        status.st_ino,
    )
    entry = cache_dir / hashlib.sha256(ascii(identity).encode()).hexdigest()
    with suppress(OSError):
        stored = entry.read_bytes()
        if stored == _with_checksum(digest := stored[:32]):
            return digest
    digest = file_digest(path)
    with suppress(OSError):
        _write_atomically(entry, _with_checksum(digest))
    return digest


def _with_checksum(digest: bytes) -> bytes:
    return digest + hashlib.sha256(digest).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        staged.write_bytes(content)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
