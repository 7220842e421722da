"""Multi-head latent attention (MLA), as in DeepSeek-V3, with weight absorption.

A head's keys and values are linear in the token's latent, so they need not be formed. The query is
mapped into the latent's space instead, attends to the latents, and the result is mapped out again.
Prefill and decode both go this way, which makes them bit-identical. A back end that does not
promise that may form the keys and values for long prompts, which takes a third of the arithmetic.
"""

import torch
from torch import Tensor

from staffel_engine.checkpoint.weights import Weights
from staffel_engine.config.layout import scaled
from staffel_engine.config.model_config import LatentAttentionConfig
from staffel_engine.models.workspace import Workspace
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.caches import LatentCache, LatentHeads, LatentRows


class LatentAttention:
    def __init__(
        self,
        config: LatentAttentionConfig,
        weights: Weights,
        workspace: Workspace,
        cache: LatentCache,
        index: int,
    ) -> None:
        self.config, self.workspace, self.cache, self.index = config, workspace, cache, index
        self._load_queries(weights)
        self._load_latents(weights)
        heads = len(workspace.shard.heads)
        self.nope_queries = workspace.rows("nope queries", heads * config.nope_size)
        self.rows = LatentRows(
            queries=workspace.rows("queries", heads * config.latent_size),
            query_ropes=workspace.rows("query ropes", heads * config.rope_size),
            latents=workspace.rows("latents", config.latent_size),
            key_ropes=workspace.rows("key ropes", config.rope_size),
        )
        self.attended = workspace.rows("attended", heads * config.latent_size)
        self.values = workspace.rows("values", heads * config.value_size)
        self.heads = LatentHeads(
            self.nope_queries,
            self.rows.query_ropes,
            self.into_latent_space,
            self.out_of_latent_space,
        )

    def forward(self, out: Rows, x: Rows, cos_sin_cache: Tensor) -> None:
        kernels, batch, rows = self.workspace.kernels, self.workspace.batch, self.rows
        self.to_latent.matmul(rows.latents, x)
        kernels.norm_heads(rows.latents, self.latent_norm, self.config.norm_eps)
        self.to_key_rope.matmul(rows.key_ropes, x)

        if self.config.query_rank:
            self.to_bottleneck.matmul(self.bottleneck, x)
            kernels.norm_heads(self.bottleneck, self.bottleneck_norm, self.config.norm_eps)
            x = self.bottleneck
        self.to_nope_queries.matmul(self.nope_queries, x)
        self.into_latent_space.matmul(rows.queries, self.nope_queries)
        self.to_query_ropes.matmul(rows.query_ropes, x)

        self.cache.rotate_and_store(self.index, rows, cos_sin_cache, batch)
        self.cache.attend(self.index, self.attended, rows, self.config.scale, batch)
        self.out_of_latent_space.matmul(self.values, self.attended)
        self.cache.attend_unabsorbed(self.index, self.values, self.heads, self.config.scale, batch)
        self.output.matmul(out, self.values)

    def _load_queries(self, weights: Weights) -> None:
        config, kernels = self.config, self.workspace.kernels
        module, inputs = "q_proj", self.workspace.config.hidden_size
        if rank := config.query_rank:
            self.to_bottleneck = kernels.matrix(weights.linear("q_a_proj", rank, inputs))
            self.bottleneck_norm = weights.vector("q_a_layernorm.weight", rank)[None]
            self.bottleneck = self.workspace.rows("bottleneck", rank)
            module, inputs = "q_b_proj", rank
        plain, rope = self._by_head(weights, module, config.nope_size, config.rope_size, inputs)
        self.to_nope_queries = kernels.matrix(plain.flatten(0, 1))
        self.to_query_ropes = kernels.matrix(self._in_halves(rope).flatten(0, 1))

    def _load_latents(self, weights: Weights) -> None:
        config, kernels = self.config, self.workspace.kernels
        size, hidden_size = config.latent_size, self.workspace.config.hidden_size
        both = weights.linear("kv_a_proj_with_mqa", size + config.rope_size, hidden_size)
        self.to_latent = kernels.matrix(both[:size])
        self.to_key_rope = kernels.matrix(self._in_halves(both[size:]))
        self.latent_norm = weights.vector("kv_a_layernorm.weight", size)[None]
        keys, values = self._by_head(
            weights, "kv_b_proj", config.nope_size, config.value_size, size
        )
        self.into_latent_space = kernels.head_matrices(keys.transpose(1, 2))
        self.out_of_latent_space = kernels.head_matrices(values)
        inputs = self._of_heads(config.value_size)
        self.output = kernels.matrix(weights.linear("o_proj", hidden_size, inputs))

    def _by_head(
        self, weights: Weights, module: str, first: int, second: int, inputs: int
    ) -> tuple[Tensor, Tensor]:
        """Read a weight whose heads have two parts, and return each as [heads, outputs, inputs]."""
        heads = weights.linear(module, self._of_heads(first + second), inputs)
        heads = heads.view(-1, first + second, inputs)
        return heads[:, :first], heads[:, first:]

    def _of_heads(self, size: int) -> tuple[int, range]:
        return self.config.head_count * size, scaled(self.workspace.shard.heads, size)

    def _in_halves(self, weight: Tensor) -> Tensor:
        """Reorder the outputs so that RoPE's pairs are where the kernels expect them."""
        if not self.config.interleaved:
            return weight
        return torch.cat([weight[..., 0::2, :], weight[..., 1::2, :]], dim=-2)
