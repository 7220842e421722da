"""The sparse indexer in plain torch."""

from torch import Tensor
from torch.nn import functional

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.interface.batch import Batch
from staffel_kernels.interface.caches import IndexerRows, LayerNorm
from staffel_kernels.interface.shapes import IndexerShape
from staffel_kernels.reference.pages import Pages, heads_of, rotate, sequences, store


class ReferenceIndexerCache(Pages):
    def __init__(self, shape: IndexerShape, page_count: int) -> None:
        super().__init__(page_count, shape.layer_count, PAGE_TOKENS, shape.head_size)
        self._size, self._top_k = shape.head_size, shape.top_k

    def rotate_and_store(
        self, layer: int, rows: IndexerRows, norm: LayerNorm, cos_sin_cache: Tensor, batch: Batch
    ) -> None:
        rotate(heads_of(rows.queries, self._size), cos_sin_cache, batch)
        keys = functional.layer_norm(
            rows.keys.live(), [self._size], norm.weight, norm.bias, norm.eps
        )
        rotate(keys[:, None], cos_sin_cache, batch)
        store(self._pages[:, layer], keys, batch)

    def select(self, layer: int, selected: Tensor, rows: IndexerRows, batch: Batch) -> None:
        queries = heads_of(rows.queries, self._size)
        for span, pages in sequences(batch):
            keys = self._pages[:, layer][pages].flatten(0, 1).float()
            for row in range(span.start, span.stop):
                products = queries[row] @ keys[: int(batch.positions[row]) + 1].T
                scores = rows.head_weights.values[row] @ products.relu()
                best = scores.argsort(descending=True, stable=True)[: self._top_k].sort().values
                slots = pages[best // PAGE_TOKENS] * PAGE_TOKENS + best % PAGE_TOKENS
                selected[row, : len(slots)] = slots
