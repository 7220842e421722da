"""Batch invariance: a token's bits depend on its own sequence and on nothing else."""

import itertools
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import cache

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from staffel_kernels.cpu import CpuKernels
from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.kernels import Kernels
from staffel_kernels.interface.shapes import AttentionShape
from staffel_kernels.reference import ReferenceKernels
from tests.kernels.buffers import (
    Chunk,
    batch_of,
    poison_pages,
    random_cos_sin_cache,
    same_bits,
    scattered_pages,
)
from tests.kernels.instruction_sets import each_instruction_set

SHAPE = AttentionShape(layer_count=2, head_count=3, kv_head_count=1, head_size=10)
HIDDEN, QKV, MLP, VOCAB, PAGE_COUNT = 30, 50, 41, 53, 80
PROMPT = [position * position % VOCAB for position in range(530)]  # three attention segments


class TinyModel:
    """Uses every kernel. Its two layers share their weights."""

    def __init__(self, kernels: Kernels) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            self.embedding = kernels.matrix(torch.randn(VOCAB, HIDDEN).bfloat16())
            self.qkv = kernels.matrix(torch.randn(QKV, HIDDEN).half() / 4, torch.randn(QKV))
            self.swiglu = kernels.swiglu(*torch.randn(2, MLP, HIDDEN).bfloat16() / 4)
            self.down = kernels.matrix(torch.randn(HIDDEN, MLP) / 4)
            self.norm = torch.randn(HIDDEN)
            self.cos_sin_cache = random_cos_sin_cache(len(PROMPT), SHAPE.head_size)
        self.kernels = kernels
        self.cache = kernels.kv_cache(SHAPE, PAGE_COUNT)
        poison_pages(self.cache, SHAPE, PAGE_COUNT)

    def forward(self, logits: Tensor, batch: Batch) -> None:
        residual, x, delta, qkv, mlp = (
            Rows(torch.full((len(logits), width), torch.nan), batch.token_count)
            for width in (HIDDEN, HIDDEN, HIDDEN, QKV, MLP)
        )
        self.embedding.look_up(residual, batch.token_ids)
        self.kernels.add_rms_norm(x, residual, None, self.norm, 1e-5)
        for layer in range(SHAPE.layer_count):
            self.qkv.matmul(qkv, x)
            self.cache.rotate_and_store(layer, qkv, self.cos_sin_cache, batch)
            self.cache.attend(layer, delta, qkv, 0.3, batch)
            self.kernels.add_rms_norm(x, residual, delta, self.norm, 1e-5)
            self.swiglu.matmul(mlp, x)
            self.down.matmul(delta, mlp)
            self.kernels.add_rms_norm(x, residual, delta, self.norm, 1e-5)
        wanted = Rows(torch.empty(len(logits), HIDDEN), batch.logit_count)
        self.kernels.gather_rows(wanted, x, batch.logit_rows)
        self.embedding.matmul(Rows(logits, batch.logit_count), wanted)


def prompt_logits(kernels: Kernels, chunk_sizes: Sequence[int], crowd_size: int = 0) -> Tensor:
    """Computes PROMPT chunk by chunk, behind `crowd_size` other sequences in each step."""
    model, parts, start = TinyModel(kernels), [], 0
    pages, *crowd_pages = scattered_pages([len(PROMPT)] + [16] * crowd_size)
    crowd = [Chunk(each, range(1 + index % 4)) for index, each in enumerate(crowd_pages)]
    crowd_ids = [7] * sum(len(chunk.positions) for chunk in crowd)
    sizes = itertools.cycle(chunk_sizes)
    while start < len(PROMPT):
        end = min(start + next(sizes), len(PROMPT))
        batch = batch_of([*crowd, Chunk(pages, range(start, end))], crowd_ids + PROMPT[start:end])
        logits = torch.full((int(batch.token_count), VOCAB), torch.nan)
        model.forward(logits, batch)
        parts.append(logits[len(crowd_ids) :])
        start = end
    return torch.cat(parts)


@cache
def baseline(products="float32") -> Tensor:
    return prompt_logits(CpuKernels(1, "portable", products), [len(PROMPT)])


@each_instruction_set
@pytest.mark.parametrize(
    ("thread_count", "products"), [(1, "float32"), (2, "float32"), (5, "float32"), (2, "int16")]
)
@pytest.mark.parametrize(
    ("chunk_sizes", "crowd_size"), [([530], 0), ([64], 3), ([1, 1, 2, 7, 45], 0), ([1, 31], 21)]
)
def test_every_path_gives_the_same_bits(
    instruction_set, thread_count, products, chunk_sizes, crowd_size
):
    kernels = CpuKernels(thread_count, instruction_set, products)
    assert same_bits(prompt_logits(kernels, chunk_sizes, crowd_size), baseline(products))


def test_other_numerics_are_close_but_not_the_same() -> None:
    logits = prompt_logits(ReferenceKernels(), [len(PROMPT)])
    assert_close(logits, baseline(), atol=0.1, rtol=0)
    assert not same_bits(logits, baseline())


def test_the_thread_count_may_change_during_a_step() -> None:
    kernels, counts = CpuKernels(1), itertools.cycle([4, 1, 2, 7])
    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(prompt_logits, kernels, [100])
        while not result.done():
            kernels.set_thread_count(next(counts))
            torch.zeros(1000)  # lets go of the GIL
    assert same_bits(result.result(), baseline())


def test_cores_may_come_and_go_within_a_kernel():
    kernels, flags = CpuKernels(4), array("i", [1, 0, 0])
    kernels.share_cores(memoryview(flags))
    with ThreadPoolExecutor(1) as executor:
        result, turns = executor.submit(prompt_logits, kernels, [100]), itertools.count()
        while not result.done():
            flags[1 + next(turns) % 2] ^= 1
            torch.zeros(1000)  # lets go of the GIL
    assert same_bits(result.result(), baseline())


def test_a_replay_reads_its_buffers_afresh(kernels: CpuKernels) -> None:
    (pages,) = scattered_pages([len(PROMPT)])
    batch = batch_of([Chunk(pages, range(300))], PROMPT[:300])
    logits = torch.full((300, VOCAB), torch.nan)
    # The model and its buffers outlive this line only through the replay.
    replay = kernels.capture(lambda: TinyModel(kernels).forward(logits, batch))
    assert logits.isnan().all()
    for start, end in [(0, 300), (300, 301), (301, 301), (301, 530)]:
        step = batch_of([Chunk(pages, range(start, end))], PROMPT[start:end])
        for field in fields(Batch):
            if isinstance(values := getattr(step, field.name), torch.Tensor):
                getattr(batch, field.name).view(-1)[: values.numel()] = values.flatten()
        logits.fill_(torch.nan)
        replay()
        assert same_bits(logits[: end - start], baseline()[start:end])
        assert logits[end - start :].isnan().all()
