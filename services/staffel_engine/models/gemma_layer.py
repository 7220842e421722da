"""Gemma's layer, which normalises each sublayer's output as well as its input.

Gemma 4 adds experts beside the MLP, a third sublayer for per-layer embeddings, and a scale.
"""

from torch import Tensor

from staffel_engine.checkpoint.weights import Weights
from staffel_engine.config.model_config import ExpertsConfig, GemmaConfig
from staffel_engine.models.embedding import read_layer_tables
from staffel_engine.models.layer import Residual, load_mixer
from staffel_engine.models.mlp import Mlp
from staffel_engine.models.moe import Moe
from staffel_engine.models.workspace import Workspace
from staffel_kernels.interface.batch import Rows


def load_gemma_layers(
    config: GemmaConfig, body: Weights, workspace: Workspace
) -> list["GemmaLayer"]:
    shard, size = workspace.shard, config.layer_input_size
    tables = read_layer_tables(body, shard, size) if size else {}
    return [GemmaLayer(config, n, body, workspace, tables.pop(n, None)) for n in shard.layers]


class GemmaLayer:
    def __init__(
        self,
        config: GemmaConfig,
        number: int,
        body: Weights,
        workspace: Workspace,
        table: Tensor | None,
    ) -> None:
        weights, model = body / "layers" / number, workspace.config
        self.workspace = workspace
        self.mixer_norm = workspace.norm_weight(weights, "input_layernorm")
        self.mixer = load_mixer(number, weights, workspace)
        self.mixer_output_norm = workspace.norm_weight(weights, "post_attention_layernorm")
        self.mlp_norm = workspace.norm_weight(weights, "pre_feedforward_layernorm")
        self.mlp = Mlp(model.layers[number].mlp_size, weights / "mlp", workspace)
        self.mlp_output_norm = workspace.norm_weight(weights, "post_feedforward_layernorm")
        experts = model.experts_of(number)
        self.experts = _Experts(experts, weights, workspace) if experts else None
        self.input = None if table is None else _LayerInput(table, number, body, workspace)
        self.scale = weights.tensor("layer_scalar", 1) if config.has_layer_scales else 1.0

    def forward(self, residual: Residual) -> None:
        residual.add(self.mixer, residual.norm(self.mixer_norm), self.mixer_output_norm)
        x = residual.norm(self.mlp_norm)
        if self.experts:
            dense, routed = self.experts.forward(self.mlp, x, residual)
            self.workspace.kernels.add_rms_norm(
                residual.delta, dense, routed, self.mlp_output_norm, self.workspace.config.norm_eps
            )
            residual.add_delta()
        else:
            residual.add(self.mlp, x, self.mlp_output_norm)
        if self.input:
            residual.norm(self.mlp_norm)  # only for the sum: this sublayer has no norm before it
            self.input.forward(residual.delta, residual.values)
        residual.add_delta(float(self.scale))


class _Experts:
    """Routed experts beside the MLP, with norms of their own."""

    def __init__(self, config: ExpertsConfig, weights: Weights, workspace: Workspace) -> None:
        size = workspace.config.hidden_size
        self.workspace, self.moe = workspace, Moe(config, weights, workspace)
        self.router_norm = weights.vector("router.scale", size) * size**-0.5
        self.input_norm = workspace.norm_weight(weights, "pre_feedforward_layernorm_2")
        self.output_norms = [
            workspace.norm_weight(weights, f"post_feedforward_layernorm_{n}")[None] for n in (1, 2)
        ]
        self.outputs = workspace.rows("dense output", size), workspace.rows("routed output", size)

    def forward(self, mlp: Mlp, x: Rows, residual: Residual) -> tuple[Rows, Rows]:
        """Return the normalised outputs of the MLP and of the experts."""
        workspace, (dense, routed) = self.workspace, self.outputs
        mlp.forward(dense, x)
        router_input = residual.norm(self.router_norm, residual.delta)
        self.moe.forward(routed, residual.norm(self.input_norm), router_input)
        for output, weight in zip(self.outputs, self.output_norms, strict=True):
            workspace.all_reduce(output)
            workspace.kernels.norm_heads(output, weight, workspace.config.norm_eps)
        return self.outputs


class _LayerInput:
    """Adds the token's embedding for this layer, gated by the residual. Its output is whole."""

    def __init__(self, table: Tensor, number: int, body: Weights, workspace: Workspace) -> None:
        model, kernels, size = workspace.config, workspace.kernels, table.shape[1]
        weights, hidden_size = body / "layers" / number, model.hidden_size
        own = model.layer_count * size, range(number * size, (number + 1) * size)
        self.table = kernels.matrix(table)
        self.projection = kernels.matrix(
            body.linear("per_layer_model_projection", own, hidden_size)
        )
        self.projection_norm = (
            workspace.norm_weight(body, "per_layer_projection_norm", size) / 2**0.5
        )
        self.gate = kernels.matrix(weights.linear("per_layer_input_gate", size, hidden_size))
        self.output = kernels.matrix(weights.linear("per_layer_projection", hidden_size, size))
        self.output_norm = workspace.norm_weight(weights, "post_per_layer_input_norm")[None]
        self.workspace, self.table_scale = workspace, (size / 2) ** 0.5
        self.embedded = workspace.rows("embedded", hidden_size)  # which the decoder fills
        self.inputs, self.projected, self.gates = (
            workspace.rows(f"layer {use}", size) for use in ("inputs", "projection", "gates")
        )

    def forward(self, out: Rows, x: Rows) -> None:
        workspace, kernels, config = self.workspace, self.workspace.kernels, self.workspace.config
        token_ids, norm = workspace.batch.token_ids, self.projection_norm
        self.table.look_up(self.inputs, token_ids, self.table_scale, workspace.shard.vocab.start)
        workspace.all_reduce(self.inputs)
        self.projection.matmul(self.projected, self.embedded)
        # Dividing a norm's input by sqrt(hidden size) is the same as this larger epsilon.
        kernels.norm_heads(self.projected, norm[None], config.norm_eps * config.hidden_size)
        kernels.add_rms_norm(self.gates, self.inputs, self.projected, norm, 1)  # for the sum alone
        self.gate.matmul(self.gates, x)
        kernels.gate(self.inputs, self.gates, "gelu")
        self.output.matmul(out, self.inputs)
        kernels.norm_heads(out, self.output_norm, config.norm_eps)
