"""Makes a rank's caches, and tells each layer where it keeps its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from staffel_engine.config.kv_groups import kv_groups
from staffel_engine.config.layout import Shard
from staffel_engine.contracts.step import Capacity
from staffel_kernels.interface.batch import Batch
from staffel_kernels.interface.blocks import BlockCopier, joined
from staffel_kernels.interface.caches import (
    Cache,
    IndexerCache,
    KvCache,
    LatentCache,
    RecurrentCache,
)
from staffel_kernels.interface.kernels import Kernels
from staffel_kernels.interface.shapes import (
    AttentionShape,
    CacheShape,
    IndexerShape,
    LatentShape,
    RecurrentShape,
)

CacheT = TypeVar("CacheT", bound=Cache)


@dataclass(frozen=True)
class CacheLayer(Generic[CacheT]):
    """Where one of the model's layers keeps its tokens."""

    cache: CacheT
    index: int  # among the cache's layers
    batch: Batch  # of the cache's KV group


class Caches:
    """A rank's caches, each listed under the numbers of the layers that write to it."""

    def __init__(
        self, shard: Shard, kernels: Kernels, batches: Sequence[Batch], capacity: Capacity
    ) -> None:
        self.keys_and_values: dict[int, CacheLayer[KvCache]] = {}
        self.latents: dict[int, CacheLayer[LatentCache]] = {}
        self.indexers: dict[int, CacheLayer[IndexerCache]] = {}
        self.states: dict[int, CacheLayer[RecurrentCache]] = {}
        self.blocks: list[BlockCopier] = []  # for each KV group
        self._kernels, self._slot_count = kernels, capacity.max_sequences
        for group, batch, pages in zip(
            kv_groups(shard), batches, capacity.page_counts, strict=True
        ):
            held = [self._add(c.shape, c.layers, batch, pages) for c in group.caches if c.layers]
            self.blocks.append(joined([cache.blocks for cache in held]))

    def _add(self, shape: CacheShape, layers: Sequence[int], batch: Batch, pages: int) -> Cache:
        def listed(cache: CacheT, by_layer: dict[int, CacheLayer[CacheT]]) -> Cache:
            by_layer |= {n: CacheLayer(cache, index, batch) for index, n in enumerate(layers)}
            return cache

        kernels = self._kernels
        match shape:
            case AttentionShape():
                return listed(kernels.kv_cache(shape, pages), self.keys_and_values)
            case LatentShape():
                return listed(kernels.latent_cache(shape, pages), self.latents)
            case IndexerShape():
                return listed(kernels.indexer_cache(shape, pages), self.indexers)
            case RecurrentShape():
                return listed(kernels.recurrent_cache(shape, pages, self._slot_count), self.states)
