"""Block hashes, the keys of prefix caching: each covers its tokens and its parent's hash."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

from staffel_kernels import PAGE_TOKENS

BLOCK_TOKENS = PAGE_TOKENS
KEY_BYTES = 8  # see `index_key`


def root_hash(fingerprint: bytes, numerics_id: str, cache_scope: bytes) -> bytes:
    """The parent hash of a sequence's first block.

    It covers everything but the tokens that decides a block's bytes, and who may share them.
    """
    parts = (
        f"staffel-block-{BLOCK_TOKENS}".encode(),
        fingerprint,
        numerics_id.encode(),
        cache_scope,
    )
    return sha256(b"".join(sha256(part).digest() for part in parts)).digest()


def hash_blocks(parent: bytes, token_ids: "array[int]") -> list[bytes]:
    """Hash the full blocks in `token_ids` (int32), which follow the block hashed as `parent`."""
    data = token_ids.tobytes()
    size = BLOCK_TOKENS * token_ids.itemsize
    block_hashes = []
    for end in range(size, len(data) + 1, size):
        parent = sha256(parent + data[end - size : end]).digest()
        block_hashes.append(parent)
    return block_hashes


def blocks_for(token_count: int) -> int:
    return -(-token_count // BLOCK_TOKENS)


def index_key(block_hash: bytes) -> int:
    """Shorten a block hash to cache-index's 64-bit key. A collision can only mislead placement."""
    return int.from_bytes(block_hash[:KEY_BYTES], "little")


def joined_keys(block_hashes: Iterable[bytes]) -> bytes:
    """Concatenate the blocks' index keys, as cache-index's lookups take them."""
    return b"".join([block_hash[:KEY_BYTES] for block_hash in block_hashes])
