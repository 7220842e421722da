"""Loads the embedding and the head, of which each rank holds a slice of the vocabulary."""

from torch import Tensor
from torch.nn import functional

from staffel_engine.checkpoint.weights import Weights
from staffel_engine.config.layout import Shard, scaled
from staffel_engine.models.workspace import Workspace
from staffel_kernels.interface.weights import Matrix

_ROWS_AT_ONCE = 8192


def read_layer_tables(body: Weights, shard: Shard, size: int) -> dict[int, Tensor]:
    """Read Gemma 4's per-layer embeddings, which lie side by side in one tensor, by layer.

    It goes through the rows once, since a compressed file decodes whole rows.
    """
    config, tables = shard.config, dict[int, Tensor]()
    columns = config.layer_count * size, scaled(shard.layers, size)
    own = range(config.vocab_size)[shard.vocab.start : shard.vocab.stop]
    for first in range(0, len(own), _ROWS_AT_ONCE):
        rows = config.vocab_size, own[first : first + _ROWS_AT_ONCE]
        values = body.linear("embed_tokens_per_layer", rows, columns)
        for number, part in zip(shard.layers, values.split(size, dim=1), strict=True):
            if not first:
                tables[number] = part.new_zeros(len(shard.vocab), size)
            tables[number][first : first + len(part)] = part
    return tables


def load_embedding_and_head(
    weights: Weights, workspace: Workspace
) -> tuple[Matrix | None, Matrix | None]:
    """Load whichever of the embedding and the head this stage needs, sharing them if tied.

    As in transformers, a stored head that differs from the embedding overrules tying.
    """
    config, shard, checkpoint = workspace.config, workspace.shard, weights.checkpoint
    names = [f"{checkpoint.body_prefix}embed_tokens", f"{checkpoint.head_prefix}lm_head"]
    if config.tied_head:
        names = [name for name in names if f"{name}.weight" in weights] or names

    def read(name: str) -> Tensor:
        table = weights.linear(name, (config.vocab_size, shard.vocab), config.hidden_size)
        missing = len(shard.vocab) - len(table)
        return functional.pad(table, (0, 0, 0, missing)) if missing else table

    if not (shard.needs_embedding and shard.is_last_stage):
        return (
            workspace.kernels.matrix(read(names[0])) if shard.needs_embedding else None,
            workspace.kernels.matrix(read(names[-1])) if shard.is_last_stage else None,
        )
    tables = [read(name) for name in names]
    first = workspace.kernels.matrix(tables[0])
    if config.tied_head and (len(tables) == 1 or tables[0].equal(tables[1])):
        return first, first
    return first, workspace.kernels.matrix(tables[1])
