"""The tile sizes that tuning chooses among. The first of each list is the default.

With `deterministic` each list has one entry, the same for every batch: that, and no split-K, makes
the kernels batch invariant.
"""

from dataclasses import dataclass, replace

from staffel_kernels.cuda.grouped_weights import Form
from staffel_kernels.cuda.launcher import FEW_TOKENS, Launcher, blocks

ANY_TOKENS = 1 << 20
_ROOMY_BYTES = 160 << 10  # the shared memory of a data-centre card
SPLIT_VALUES = 8 << 20  # the most sums that a matmul's parts store
SPLIT_TILES = SPLIT_VALUES // (2 * 16 * 64)  # two parts of the smallest tile
_MAX_PARTS = 8
_MAX_OWN_ROWS = 64  # above that, Triton is not timed against cuBLAS


@dataclass(frozen=True)
class MatmulTile:
    rows: int  # of x
    outputs: int  # rows of the weights
    inputs: int
    warps: int
    stages: int
    parts: int = 1  # into which the inputs are divided (split-K)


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


def matmul_tiles(
    launch: Launcher, form: Form, rows: int, has_library: bool
) -> list[MatmulTile | None]:
    """For a dense matmul of this many rows. None stands for cuBLAS."""
    if launch.deterministic:
        return [MatmulTile(64, 64, form.tile_inputs or 64, 4, 4)]
    height = 16 if rows <= 16 else 64 if rows <= 64 else 128
    own = _tiles(launch, form, height, form.count * blocks(rows, height))
    tiles: list[MatmulTile | None] = [*own]
    if has_library:
        tiles = [None, *own[:2]] if rows <= _MAX_OWN_ROWS else [None]
    # These sum in different orders, and ranks that chose differently would not route alike.
    return tiles[:1] if launch.is_sharded else tiles


def expert_tiles(launch: Launcher, form: Form, pairs: int, total: int) -> list[MatmulTile]:
    """For so many pairs, which are spread over `total` experts on all ranks."""
    if launch.deterministic:
        return [MatmulTile(16, 64, form.tile_inputs or 64, 4, 4)]
    height = 16 if pairs <= 12 * total else 64 if pairs <= 96 * total else 128
    return _tiles(launch, form, height, min(form.count, pairs) + pairs // height)


def _tiles(launch: Launcher, form: Form, rows: int, row_tiles: int) -> list[MatmulTile]:
    """For a matmul whose x has `row_tiles` tiles of so many rows at most."""
    if rows == 16:
        sizes = [(64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 4, 3)]
    elif rows == 64:
        sizes = [(64, 128, 4, 3), (128, 128, 8, 3)]
    else:
        sizes = [(128, 64, 8, 3), (128, 128, 8, 3), (64, 128, 4, 3)]
    tiles = [
        MatmulTile(rows, outputs, form.tile_inputs or inputs, warps, stages)
        for outputs, inputs, warps, stages in sizes
    ]
    return [*dict.fromkeys(_split(launch, form, tile, row_tiles) for tile in tiles)]


def _split(launch: Launcher, form: Form, tile: MatmulTile, row_tiles: int) -> MatmulTile:
    """Divide the inputs until the card is full. Decoding weights takes more programs to fill it."""
    tiles = row_tiles * blocks(form.outputs, tile.outputs)
    depth = 1 if tile.rows > 64 else 2 if form.format == "plain" or form.takes_fp8 else 4
    most = min(
        _MAX_PARTS,
        depth * launch.device.multiprocessor_count // tiles,
        form.inputs // (2 * tile.inputs),
        SPLIT_VALUES // (tiles * tile.rows * tile.outputs),
    )
    return replace(tile, parts=max(1, most))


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
