"""MoE routing and experts: the wrappers of native/kernels/route.c and experts.c."""

from collections.abc import Iterable

import torch
from torch import Tensor

from staffel_kernels.cpu.arguments import Field, Structs, activation_field, checked, rows_field
from staffel_kernels.cpu.launcher import Launcher
from staffel_kernels.cpu.matrices import bias_copy
from staffel_kernels.cpu.packer import Packer, Panels, Products
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.shapes import Activation, Routing
from staffel_kernels.interface.weights import ExpertWeights, TopK


def route(
    launcher: Launcher,
    topk: TopK,
    logits: Rows,
    bias: Tensor | None,
    routing: Routing,
    scales: Tensor | None,
) -> None:
    expert_count = logits.values.shape[-1]
    if fault := routing.fault(expert_count):
        raise ValueError(fault)
    shape = len(logits.values), routing.top_k
    launcher.launch(
        "route",
        topk_ids=checked("topk.ids", topk.ids, torch.int32, *shape),
        topk_weights=checked("topk.weights", topk.weights, torch.float32, *shape),
        logits=rows_field("logits", logits, expert_count),
        bias=None if bias is None else checked("bias", bias, torch.float32, expert_count),
        scales=None if scales is None else checked("scales", scales, torch.float32, expert_count),
        top_k=routing.top_k,
        is_sigmoid=routing.scoring == "sigmoid",
        normalise=routing.normalise,
        scale=float(routing.scale),
        group_count=routing.group_count,
        top_k_groups=routing.top_k_groups,
    )


def _pack_expert(packer: Packer, weights: ExpertWeights) -> tuple[Panels, Panels, Field]:
    """Return the gate and up projections, the down projection, and the biases of the two."""
    products: Products = "int16" if packer.products == "int16" else "float32"
    gate_up = packer.pack(weights.gate, weights.up, products=products)
    down = packer.pack(weights.down, products=products)
    if weights.biases is None:
        return gate_up, down, (None, None)
    gate_up_bias = torch.cat([bias_copy(bias, gate_up.output_count) for bias in weights.biases[:2]])
    return gate_up, down, (gate_up_bias, bias_copy(weights.biases[2], down.output_count))


class CpuExperts:
    def __init__(
        self, packer: Packer, weights: Iterable[ExpertWeights], first: int, activation: Activation
    ) -> None:
        experts = [_pack_expert(packer, each) for each in weights]
        shapes = {(up.output_count, up.input_count) for up, _, _ in experts}
        shapes |= {(down.input_count, down.output_count) for _, down, _ in experts}
        if len(shapes) != 1:
            raise ValueError(f"experts must have one MLP size and width, not {sorted(shapes)}")
        [(self._mlp_size, self._width)] = shapes
        self._rounded_width = max(
            max(up.rounded_width, down.rounded_width) for up, down, _ in experts
        )
        self._packer = packer
        self._experts = Structs((up.field, down.field, biases) for up, down, biases in experts)
        self._activation = activation
        self._numbers = range(first, first + len(experts))

    def forward(self, out: Rows, x: Rows, topk: TopK, *, add: bool = False) -> None:
        topk_ids = checked("topk.ids", topk.ids, torch.int32, len(x.values), None)
        self._packer.launcher.launch(
            "experts",
            out=rows_field("out", out, self._width),
            x=rows_field("x", x, self._width),
            topk_ids=topk_ids,
            topk_weights=checked("topk.weights", topk.weights, torch.float32, *topk_ids.shape),
            top_k=topk_ids.shape[1],
            experts=self._experts,
            first_expert=self._numbers.start,
            expert_count=len(self._numbers),
            mlp_size=self._mlp_size,
            add=add,
            activation=activation_field(self._activation),
            sorted=self._packer.scratch("sorted", topk_ids.numel(), self._width),
            gated=self._packer.scratch("gated", topk_ids.numel(), self._mlp_size),
            rounded=self._packer.scratch("rounded", topk_ids.numel(), self._rounded_width),
            rounded_width=self._rounded_width,
        )
