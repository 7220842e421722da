"""Loads the embedding and the head, of which each rank holds a slice of the vocabulary."""

from torch import Tensor
from torch.nn import functional

from staffel_engine.checkpoint.weights import Extent, Weights
from staffel_engine.config.layout import Shard
from staffel_engine.models.workspace import Workspace
from staffel_kernels.interface.weights import Matrix


def read_table(weights: Weights, module: str, shard: Shard, columns: Extent) -> Tensor:
    """Read a rank's rows of a table. Zeros fill up the last rank's."""
    table = weights.linear(module, (shard.config.vocab_size, shard.vocab), columns)
    missing = len(shard.vocab) - len(table)
    return functional.pad(table, (0, 0, 0, missing)) if missing else table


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
        return read_table(weights, name, shard, config.hidden_size)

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
