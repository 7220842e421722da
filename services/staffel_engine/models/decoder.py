"""One rank's shard of a decoder: layers of attention and MLP or MoE, each after an RMS norm."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from staffel_engine.checkpoint.weights import Weights
from staffel_engine.config.model_config import GroupedAttentionConfig, LatentAttentionConfig
from staffel_engine.models.attention import GroupedAttention
from staffel_engine.models.latent_attention import LatentAttention
from staffel_engine.models.mlp import Mlp
from staffel_engine.models.moe import Moe
from staffel_engine.models.workspace import Workspace
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.caches import Cache
from staffel_kernels.interface.shapes import AttentionShape, LatentShape
from staffel_kernels.interface.weights import Matrix

Attention = GroupedAttention | LatentAttention


class Collectives(Protocol):
    """The tensor-parallel collectives of one pipeline stage. All its ranks make the same calls."""

    def all_reduce(self, rows: Tensor) -> None:
        """Replace the rows with their sum over the ranks."""

    def broadcast(self, values: Tensor) -> None:
        """Replace the values with the first rank's."""

    def gather(self, columns: Tensor, out: Tensor | None = None) -> None:
        """Concatenate the ranks' columns into the first rank's `out`, dropping any padding."""


class Layer:
    def __init__(
        self, number: int, weights: Weights, workspace: Workspace, attention: Attention
    ) -> None:
        config = workspace.config
        self.attention_norm = weights.vector("input_layernorm.weight", config.hidden_size)
        self.attention = attention
        self.mlp_norm = weights.vector("post_attention_layernorm.weight", config.hidden_size)
        if experts := config.experts_of(number):
            self.mlp: Moe | Mlp = Moe(experts, weights, workspace)
        else:
            module = "shared_mlp" if config.is_mlp_fused else "mlp"
            self.mlp = Mlp(config.mlp_size, weights / module, workspace, config.is_mlp_fused)


class Decoder:
    """The layers of one pipeline stage, with the embedding if it is first and the head if last.

    Activations pass from one stage to the next in `residual`.
    """

    def __init__(
        self,
        weights: Weights,
        workspace: Workspace,
        page_count: int,
        collectives: Collectives | None,
    ) -> None:
        config, shard, kernels = workspace.config, workspace.shard, workspace.kernels
        self.workspace, self.collectives = workspace, collectives
        self.embedding, self.head = _embedding_and_head(weights, workspace)
        self.cache, attention = _cache_and_attention(workspace, page_count)
        self.layers = []
        for index, number in enumerate(shard.layers):
            layer = weights / "model.layers" / number
            self.layers.append(
                Layer(number, layer, workspace, attention(layer / "self_attn", index=index))
            )

        self.residual = workspace.rows("residual", config.hidden_size)
        self.normed = workspace.rows("normed", config.hidden_size)
        self.delta = workspace.rows("delta", config.hidden_size)  # which the next norm adds in
        self.final_norm = self.layers[-1].mlp_norm  # any will do: only the residual is passed on
        self.logits: Rows | None = None  # on the rank that samples
        if self.head:
            self.final_norm = weights.vector("model.norm.weight", config.hidden_size)
            self.final_norm *= config.logit_scale
            self.wanted = workspace.logit_rows(config.hidden_size, kernels.dtype)
            self.logits = self.own_logits = workspace.logit_rows(len(shard.vocab), torch.float32)
            if collectives:
                is_first = shard.tp_rank == 0
                self.logits = (
                    workspace.logit_rows(config.vocab_size, torch.float32) if is_first else None
                )

    def forward(self, cos_sin_cache: Tensor) -> None:
        """Store the batch's keys and values, and leave its final hidden states."""
        workspace, batch = self.workspace, self.workspace.batch
        if self.embedding:
            scale, first_id = workspace.config.embedding_scale, workspace.shard.vocab.start
            self.embedding.look_up(self.residual, batch.token_ids, scale, first_id)
            self._all_reduce(self.residual)
        for index, layer in enumerate(self.layers):
            self._add_and_norm(self.delta if index else None, layer.attention_norm)
            layer.attention.forward(self.delta, self.normed, cos_sin_cache)
            self._all_reduce(self.delta)

            self._add_and_norm(self.delta, layer.mlp_norm)
            layer.mlp.forward(self.delta, self.normed)
            self._all_reduce(self.delta)

        self._add_and_norm(self.delta, self.final_norm)

    def compute_logits(self) -> None:
        """After `forward`, write the logits of the batch's `logit_rows`."""
        kernels = self.workspace.kernels
        if self.head:
            kernels.gather_rows(self.wanted, self.normed, self.workspace.batch.logit_rows)
            self.head.matmul(self.own_logits, self.wanted)
            if self.collectives:
                whole = [self.logits] if self.logits else []
                kernels.interleave(self.collectives.gather, self.own_logits, *whole)

    def _add_and_norm(self, delta: Rows | None, weight: Tensor) -> None:
        config = self.workspace.config
        self.workspace.kernels.add_rms_norm(
            self.normed, self.residual, delta, weight, config.norm_eps, config.residual_scale
        )

    def _all_reduce(self, partial_sum: Rows) -> None:
        if self.collectives:
            self.workspace.kernels.interleave(self.collectives.all_reduce, partial_sum)


def _cache_and_attention(
    workspace: Workspace, page_count: int
) -> tuple[Cache, Callable[..., Attention]]:
    config, shape = workspace.config.attention, workspace.shard.cache_shape
    if isinstance(config, LatentAttentionConfig) and isinstance(shape, LatentShape):
        latents = workspace.kernels.latent_cache(shape, page_count)
        return latents, partial(LatentAttention, config, workspace=workspace, cache=latents)
    assert isinstance(config, GroupedAttentionConfig)
    assert isinstance(shape, AttentionShape)
    cache = workspace.kernels.kv_cache(shape, page_count)
    return cache, partial(GroupedAttention, config, workspace=workspace, cache=cache)


def _embedding_and_head(
    weights: Weights, workspace: Workspace
) -> tuple[Matrix | None, Matrix | None]:
    """Load whichever of the embedding and the head this stage needs, sharing them if tied.

    As in transformers, a stored head that differs from the embedding overrules tying.
    """
    config, shard = workspace.config, workspace.shard
    names = ["model.embed_tokens", "lm_head"]
    if config.tied_head:
        names = [name for name in names if f"{name}.weight" in weights] or names

    def read(name: str) -> Tensor:
        table = weights.linear(name, (config.vocab_size, shard.vocab), config.hidden_size)
        missing = len(shard.vocab) - len(table)
        return functional.pad(table, (0, 0, 0, missing)) if missing else table

    if not (shard.is_first_stage and shard.is_last_stage):
        return (
            workspace.kernels.matrix(read(names[0])) if shard.is_first_stage else None,
            workspace.kernels.matrix(read(names[-1])) if shard.is_last_stage else None,
        )
    tables = [read(name) for name in names]
    first = workspace.kernels.matrix(tables[0])
    if config.tied_head and tables[0].equal(tables[-1]):
        return first, first
    return first, workspace.kernels.matrix(tables[1])
