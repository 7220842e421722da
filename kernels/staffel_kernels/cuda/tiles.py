"""The tile sizes that tuning chooses among. The first of each list is the default.

With `deterministic` each list has one entry, the same for every batch: that, and no split-K, makes
the kernels batch invariant.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from staffel_kernels.cuda.launcher import FEW_TOKENS, Launcher

ANY_TOKENS = 1 << 20
_ROOMY_BYTES = 160 << 10  # the shared memory of a data-centre card


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tiling:
    """Attention's tile sizes, for sequences that have from `fewest` to `most` new tokens."""

    fewest: int
    most: int
    rows: int
    keys: int
    segment: int  # the keys of a part: exactly if deterministic, and else the fewest worth a split
    warps: int
    stages: int
    programs: int  # about as many as an H100 holds at once
    waves: int  # long sequences are split until each program has about this many items


_THIN = [MatmulTile(16, 64, 4, 4), MatmulTile(16, 32, 4, 5), MatmulTile(16, 128, 4, 4)]
_SQUARE = [MatmulTile(64, 64, 4, 4), MatmulTile(64, 128, 4, 3), MatmulTile(32, 64, 4, 4)]
_LARGE = [MatmulTile(128, 128, 8, 3), MatmulTile(128, 64, 4, 4), MatmulTile(128, 256, 8, 3)]


def matmul_tiles(launch: Launcher, rows: int) -> list[MatmulTile]:
    """For a dense matmul of this many rows."""
    if launch.deterministic:
        return _SQUARE[:1]
    if rows <= 16:
        return _SQUARE[:1] + _THIN
    if rows <= 256 or not _is_roomy(launch):
        return _SQUARE + _LARGE[:2] * (rows > 64)
    return _LARGE + _SQUARE[:2]


def expert_tiles(launch: Launcher, rows: int, is_gated: bool) -> list[MatmulTile]:
    """For experts that have this many rows each, on average. A gated tile has two halves."""
    if launch.deterministic:
        return [MatmulTile(16, 64, 4, 3)]
    if rows <= 12:
        return _THIN
    if rows <= 96 or not _is_roomy(launch):
        return _SQUARE + _THIN[:1]
    large = [tile._replace(outputs=tile.outputs // (1 + is_gated)) for tile in _LARGE]
    return large + _SQUARE[:2]


def attention_tilings(
    launch: Launcher, head_size: int, has_values: bool = False
) -> list[list[Tiling]]:
    """A list for each range of new tokens. MLA has no values apart from its keys."""
    if has_values and head_size > 256:
        return _huge_head_tilings(launch)
    is_long = head_size > 128
    if launch.deterministic:  # one tiling, so that prefill and decode are bit-identical
        only = (16, 32, 512, 8, 2, 128) if is_long else (64, 64, 512, 4, 2, 256)
        return [[Tiling(1, ANY_TOKENS, *only, 2)]]
    sizes = (16, 32, 256, 4, 2, 256) if is_long else (16, 64, 256, 4, 3, 384)
    narrow = Tiling(1, FEW_TOKENS, *sizes, 6)
    sizes = (64, 32, 1024, 8, 2, 128) if is_long else (128, 64, 1024, 8, 3, 128)
    if not _is_roomy(launch):
        sizes = (16, 32, 1024, 4, 2, 128) if is_long else (64, 64, 1024, 4, 2, 128)
    wide = Tiling(FEW_TOKENS + 1, ANY_TOKENS, *sizes, 3)
    return [
        [
            narrow,
            replace(narrow, keys=narrow.keys // 2, programs=2 * narrow.programs, waves=3),
            replace(narrow, keys=narrow.keys * 2, stages=2),
            replace(narrow, stages=5),  # the page table's loads take two
        ],
        [
            wide,
            replace(wide, keys=wide.keys * 2, stages=2),
            replace(wide, rows=max(16, wide.rows // 2), warps=4, programs=2 * wide.programs),
        ],
    ]


def _huge_head_tilings(launch: Launcher) -> list[list[Tiling]]:
    """Keys and values of 512 take twice the shared memory that MLA's latents do."""
    if launch.deterministic:
        return [[Tiling(1, ANY_TOKENS, 16, 16, 512, 8, 2, 128, 2)]]
    narrow = Tiling(1, FEW_TOKENS, 16, 16, 256, 4, 2, 256, 6)
    wide = Tiling(
        FEW_TOKENS + 1, ANY_TOKENS, 64 if _is_roomy(launch) else 16, 16, 1024, 8, 2, 128, 3
    )
    return [
        [narrow, replace(narrow, keys=32), replace(narrow, stages=5)],
        [wide, replace(wide, keys=32), replace(wide, rows=32, keys=32)],
    ]


def sparse_tiling(launch: Launcher, head_count: int, latent_size: int) -> Tiling:
    """For attention over selected tokens, where a tile holds heads of one token."""
    narrow, *others = (each[0] for each in attention_tilings(launch, latent_size))
    tiling = others[0] if others and head_count >= others[0].rows else narrow
    return replace(tiling, fewest=1, most=1, segment=narrow.segment)


def _is_roomy(launch: Launcher) -> bool:
    return launch.device.shared_bytes >= _ROOMY_BYTES
