"""The mixture-of-experts (MoE) sublayer: a router, routed experts and perhaps a shared expert."""

import torch

from staffel_engine.checkpoint.weights import Weights
from staffel_engine.config.model_config import ExpertsConfig
from staffel_engine.models.mlp import Mlp
from staffel_engine.models.workspace import Workspace
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.weights import ExpertWeights, TopK


class Moe:
    """Every rank of a stage has all tokens and routes them alike, so no all-to-all is needed."""

    def __init__(self, config: ExpertsConfig, layer: Weights, workspace: Workspace) -> None:
        kernels, hidden_size = workspace.kernels, workspace.config.hidden_size
        module, router = (
            ("block_sparse_moe", "router.layer") if config.is_stacked else ("mlp", "gate")
        )
        weights = layer / module
        self.router = kernels.matrix(weights.linear(router, config.count, hidden_size))
        self.bias = None
        if config.has_correction_bias:
            self.bias = weights.vector(f"{router}.e_score_correction_bias", config.count)
        numbers, units = workspace.shard.experts(config)
        read = _read_stacked if config.is_stacked else _read_apart
        self.experts = kernels.experts(
            (read(config, weights, number, units, hidden_size) for number in numbers),
            numbers.start,
            config.count,
        )
        self.shared = None
        if config.shared_size:
            self.shared = Mlp(config.shared_size, weights / "shared_experts", workspace)

        self.kernels, self.routing = kernels, config.routing
        logits = workspace.buffer("expert logits", config.count, torch.float32)
        self.logits = Rows(logits, workspace.batch.token_count)
        self.topk = TopK(
            workspace.buffer("top-k ids", config.routing.top_k, torch.int32),
            workspace.buffer("top-k weights", config.routing.top_k, torch.float32),
        )

    def forward(self, out: Rows, x: Rows) -> None:
        self.router.matmul(self.logits, x)
        self.kernels.route(self.topk, self.logits, self.bias, self.routing)
        if self.shared:
            self.shared.forward(out, x)
        self.experts.forward(out, x, self.topk, add=self.shared is not None)


def _read_apart(
    config: ExpertsConfig, weights: Weights, number: int, units: range, hidden_size: int
) -> ExpertWeights:
    expert, own = weights / "experts" / number, (config.mlp_size, units)
    read = expert.int4_linear if config.is_int4 else expert.linear
    return ExpertWeights(
        gate=read("gate_proj", own, hidden_size),
        up=read("up_proj", own, hidden_size),
        down=read("down_proj", hidden_size, own),
    )


def _read_stacked(
    config: ExpertsConfig, weights: Weights, number: int, units: range, hidden_size: int
) -> ExpertWeights:
    expert, size = (config.count, range(number, number + 1)), config.mlp_size
    gate, up = (
        weights.tensor("input_linear.weight", expert, (2 * size, span), hidden_size)[0]
        for span in (units, range(size + units.start, size + units.stop))
    )
    down = weights.tensor("output_linear.weight", expert, hidden_size, (size, units))[0]
    return ExpertWeights(gate, up, down)
