"""Grouped-query attention (GQA) over the paged KV cache."""

import torch
from torch import Tensor

from staffel_engine.checkpoint.weights import Weights
from staffel_engine.config.layout import scaled
from staffel_engine.config.model_config import GroupedAttentionConfig
from staffel_engine.models.workspace import Workspace
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.caches import KvCache


class GroupedAttention:
    def __init__(
        self,
        config: GroupedAttentionConfig,
        weights: Weights,
        workspace: Workspace,
        cache: KvCache,
        index: int,
    ) -> None:
        shard, kernels, size = workspace.shard, workspace.kernels, config.head_size
        hidden_size = workspace.config.hidden_size
        queries = config.head_count * size, scaled(shard.heads, size)
        keys = config.kv_head_count * size, scaled(shard.kv_heads, size)
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}

        qkv_bias = output_bias = None
        if config.qkv_bias:
            qkv_bias = torch.cat([weights.tensor(f"{name}.bias", o) for name, o in outputs.items()])
        if config.output_bias and shard.tp_rank == 0:  # or the all-reduce would repeat it
            output_bias = weights.tensor("o_proj.bias", hidden_size)
        qkv = torch.cat([weights.linear(name, o, hidden_size) for name, o in outputs.items()])
        self.qkv = kernels.matrix(qkv, qkv_bias)
        self.output = kernels.matrix(weights.linear("o_proj", hidden_size, queries), output_bias)
        self.head_norms = None
        if config.head_norms:
            query_norms = weights.vector("q_norm.weight", size).expand(len(shard.heads), size)
            key_norms = weights.vector("k_norm.weight", size).expand(len(shard.kv_heads), size)
            self.head_norms = torch.cat([query_norms, key_norms])

        self.workspace, self.cache, self.index, self.scale = workspace, cache, index, config.scale
        self.projected = workspace.rows("qkv", len(qkv))
        self.attended = workspace.rows("attended", len(shard.heads) * size)

    def forward(self, out: Rows, x: Rows, cos_sin_cache: Tensor) -> None:
        workspace = self.workspace
        self.qkv.matmul(self.projected, x)
        if self.head_norms is not None:
            workspace.kernels.norm_heads(self.projected, self.head_norms, workspace.config.norm_eps)
        self.cache.rotate_and_store(self.index, self.projected, cos_sin_cache, workspace.batch)
        self.cache.attend(self.index, self.attended, self.projected, self.scale, workspace.batch)
        self.output.matmul(out, self.attended)
