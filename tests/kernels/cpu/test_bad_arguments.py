"""Whatever would send C out of bounds is refused instead."""

from dataclasses import replace

import pytest
import torch
from torch import Tensor

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.sampling import Sampling, SamplingMetadata
from staffel_kernels.interface.shapes import AttentionShape
from tests.kernels.buffers import Chunk, batch_of, int32, poisoned, random_cos_sin_cache

SHAPE = AttentionShape(layer_count=1, head_count=1, kv_head_count=1, head_size=4)


@pytest.mark.parametrize(
    "x", [torch.ones(2, 5), torch.ones(2, 4).double(), torch.ones(4, 2).T, torch.ones(8)]
)
def test_a_wrong_buffer_is_refused_when_recorded(x: Tensor) -> None:
    kernels = CpuKernels(1)
    matrix = kernels.matrix(torch.ones(3, 4))
    with pytest.raises(ValueError, match="x must be a contiguous CPU tensor"):
        kernels.capture(lambda: matrix.matmul(poisoned(2, 3), Rows(x, int32(2))))


@pytest.mark.parametrize("count", [-1, 3])
def test_a_wrong_count_is_refused_when_replayed(count: int) -> None:
    kernels = CpuKernels(1)
    x = Rows(torch.ones(2, 4), int32(2))
    out = Rows(torch.ones(9, 3), x.count)
    replay = kernels.capture(lambda: kernels.matrix(torch.ones(3, 4)).matmul(out, x))
    x.count.fill_(count)
    with pytest.raises(ValueError, match="row counts"):
        replay()


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_is_refused(index: int) -> None:
    kernels, values = CpuKernels(2), torch.ones(3, 3)
    with pytest.raises(ValueError, match="row index"):
        kernels.gather_rows(poisoned(1, 3), Rows(values, int32(3)), int32([index]))
    with pytest.raises(ValueError, match="token id"):
        kernels.sample(values, [SamplingMetadata(Sampling(logit_bias={index: 1}), 0)] * 3)
    with pytest.raises(ValueError, match="page"):
        kernels.kv_cache(SHAPE, 3).blocks.write_blocks([index], lambda block: True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slots": int32([0, 16])}, "slot"),
        ({"positions": int32([0, 20])}, "position is out of range"),
        ({"positions": int32([1, 0])}, "not consecutive"),
        ({"positions": int32([15, 16])}, "page"),
        ({"page_table": int32([1])[None]}, "page"),
        ({"sequence_starts": int32([0, 3])}, "rows"),
        ({"sequence_count": int32(2)}, "sequence count"),
    ],
)
def test_a_wrong_batch_is_refused(changes: dict[str, Tensor], message: str) -> None:
    kernels = CpuKernels(1)
    cache, qkv = kernels.kv_cache(SHAPE, 1), poisoned(2, 12)
    batch = replace(batch_of([Chunk([0], range(2))]), **changes)

    def forward() -> None:
        cache.rotate_and_store(0, qkv, random_cos_sin_cache(20, 4), batch)
        cache.attend(0, poisoned(2, 4), qkv, 1, batch)

    with pytest.raises(ValueError, match=message):
        forward()


def test_an_unknown_instruction_set_is_refused_with_the_known_ones() -> None:
    with pytest.raises(ValueError, match="portable, not mmx"):
        CpuKernels(1, "mmx")


def test_an_id_that_a_matrix_lacks_gives_zeros(kernels: CpuKernels) -> None:
    out = poisoned(4, 1)
    kernels.matrix(torch.tensor([[1.0], [2.0]])).look_up(out, int32([4, 5, 6, 7]), 3, first_id=5)
    assert out.live().flatten().tolist() == [0, 3, 6, 0]
