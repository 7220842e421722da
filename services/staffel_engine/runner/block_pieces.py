"""Where one rank's piece of a block lies within the block of the whole model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from staffel_engine.config.kv_groups import CacheShard, kv_groups
from staffel_engine.config.layout import Shard, scaled, shifted
from staffel_kernels.interface.shapes import CONV_TAPS, AttentionShape, RecurrentShape

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class _Section:
    """A stretch of a block, as [layer, row, byte], and the layers and bytes that a rank has."""

    shape: tuple[int, int, int]
    layers: range
    columns: tuple[range, ...]  # side by side in the rank's piece


@dataclass(frozen=True)
class Piece:
    """Ranks that hold the same bytes of a KV group's blocks have equal pieces."""

    size: int
    _sections: tuple[_Section, ...]

    @classmethod
    def of(cls, shard: Shard, group: int) -> "Piece":
        whole, own = kv_groups(Shard(shard.config))[group], kv_groups(shard)[group]
        pairs = zip(whole.caches, own.caches, strict=True)
        return cls(own.block_bytes, tuple(each for pair in pairs for each in _sections(*pair)))

    def put(self, blocks: Bytes, pieces: Bytes) -> None:
        """Copy [count, size] pieces into as many blocks. numpy releases the GIL meanwhile."""
        for in_blocks, in_pieces in self._views(blocks, pieces):
            in_blocks[...] = in_pieces

    def take(self, blocks: Bytes, pieces: Bytes) -> None:
        for in_blocks, in_pieces in self._views(blocks, pieces):
            in_pieces[...] = in_blocks

    def _views(self, blocks: Bytes, pieces: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        for section in self._sections:
            layers, width = section.layers, sum(map(len, section.columns))
            whole, blocks = _split_off(blocks, section.shape)
            own, pieces = _split_off(pieces, (len(layers), section.shape[1], width))
            for span in section.columns:
                part, own = own[..., : len(span)], own[..., len(span) :]
                yield whole[:, layers.start : layers.stop, :, span.start : span.stop], part


def _split_off(rows: Bytes, shape: tuple[int, int, int]) -> tuple[Bytes, Bytes]:
    """Return a view of each row's first bytes in this shape, and the rest of the rows."""
    size = shape[0] * shape[1] * shape[2]
    return rows[:, :size].reshape(len(rows), *shape), rows[:, size:]


def _sections(whole: CacheShard, own: CacheShard) -> Iterator[_Section]:
    shape, count = whole.shape, whole.shape.layer_count
    layers = range(own.first_layer, own.first_layer + len(own.layers))
    if isinstance(shape, RecurrentShape):
        matrices = scaled(own.heads, shape.key_size * shape.value_size * 4)
        yield _Section((count, 1, shape.matrix_floats * 4), layers, (matrices,))
        keys, width = scaled(own.kv_heads, shape.key_size * 4), shape.channel_widths[0] * 4
        values = shifted(scaled(own.heads, shape.value_size * 4), 2 * width)
        columns = keys, shifted(keys, width), values
        yield _Section((count, CONV_TAPS - 1, shape.channel_count * 4), layers, columns)
    elif isinstance(shape, AttentionShape):
        width = shape.block_bytes // count // 2
        yield _Section(
            (count, 2, width), layers, (scaled(own.kv_heads, width // shape.kv_head_count),)
        )
    else:
        width = shape.block_bytes // count
        yield _Section((count, 1, width), layers, (range(width),))
