"""Recurrent layers in plain torch, token by token.

A chunk that starts within a block first replays that block's earlier tokens.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from staffel_kernels import PAGE_TOKENS
from staffel_kernels.interface.batch import Batch, Rows
from staffel_kernels.interface.caches import Convolution, Recurrence
from staffel_kernels.interface.shapes import CONV_TAPS, NO_PAGE, RecurrentShape
from staffel_kernels.reference.pages import Pages, sequences


class ReferenceRecurrentCache(Pages):
    def __init__(self, shape: RecurrentShape, page_count: int) -> None:
        super().__init__(page_count, shape.block_bytes // 4, dtype=torch.float32)
        self._shape = shape
        size, front = shape.layer_count * shape.matrix_floats, (page_count, shape.layer_count)
        self._matrices = self._pages[:, :size].view(*front, -1, shape.key_size, shape.value_size)
        self._histories = self._pages[:, size:].view(*front, CONV_TAPS - 1, -1)
        # By use, layer and batch slot: a position, and the inputs from there on.
        self._recent: dict[tuple[str, int, int], tuple[int, Tensor]] = {}

    def convolve(
        self, layer: int, out: Rows, x: Rows, convolution: Convolution, batch: Batch
    ) -> None:
        histories = self._histories[:, layer]
        for rows, pages, first, inputs in self._from_block_start("conv", layer, x.live(), batch):
            padded = torch.cat([_before(histories, pages, first), inputs])
            taps = padded.unfold(0, CONV_TAPS, 1)  # [token, channel, tap]
            sums = (taps * convolution.weights.T).sum(2) + convolution.bias
            out.values[rows] = functional.silu(sums[rows.start - rows.stop :])
            for end in range(PAGE_TOKENS, len(inputs) + 1, PAGE_TOKENS):
                _keep(histories, pages, first + end, padded[end : end + CONV_TAPS - 1])

    def scan(
        self, layer: int, out: Rows, qkv: Rows, gates: Rows, recurrence: Recurrence, batch: Batch
    ) -> None:
        matrices, both = self._matrices[:, layer], torch.cat([qkv.live(), gates.live()], dim=1)
        for rows, pages, first, inputs in self._from_block_start("scan", layer, both, batch):
            state, outputs = _before(matrices, pages, first), []
            for end, token in enumerate(inputs, first + 1):
                state, output = self._advance(state, token, recurrence)
                outputs.append(output.flatten())
                if end % PAGE_TOKENS == 0:
                    _keep(matrices, pages, end, state)
            out.values[rows] = torch.stack(outputs[rows.start - rows.stop :])

    def _advance(
        self, state: Tensor, token: Tensor, recurrence: Recurrence
    ) -> tuple[Tensor, Tensor]:
        """Return the state after a token, and its output. Vectors are [head, 1, size]."""
        shape, heads = self._shape, self._shape.head_count
        q, k, v = token[: shape.channel_count].split(shape.channel_widths)
        q, k = (
            each.view(-1, 1, shape.key_size).repeat_interleave(heads // shape.key_head_count, 0)
            for each in (q, k)
        )
        v, gates = v.view(heads, 1, -1), token[shape.channel_count :, None, None]
        step = functional.softplus(gates[:heads] + recurrence.step_bias[:, None, None])
        state = state * torch.exp(recurrence.rates[:, None, None] * step)
        if shape.rule == "mamba2":
            assert recurrence.skip is not None
            state = state + k.mT * (step * v)
            return state, q @ state + recurrence.skip[:, None, None] * v
        q, k = (each * torch.rsqrt(each.square().sum(2, keepdim=True) + 1e-6) for each in (q, k))
        state = state + k.mT * (gates[heads:].sigmoid() * (v - k @ state))
        return state, q @ state * shape.key_size**-0.5

    def _from_block_start(
        self, use: str, layer: int, inputs: Tensor, batch: Batch
    ) -> Iterator[tuple[slice, Tensor, int, Tensor]]:
        """Yield each sequence's rows and pages, its block's start, and the inputs from there."""
        for sequence, (rows, pages) in enumerate(sequences(batch)):
            start = int(batch.positions[rows.start])
            first, own = start - start % PAGE_TOKENS, inputs[rows].clone()
            key = use, layer, int(batch.batch_slots[sequence])
            if first < start:
                kept_from, kept = self._recent[key]
                own = torch.cat([kept[first - kept_from : start - kept_from], own])
            self._recent[key] = first, own
            yield rows, pages, first, own


def _before(states: Tensor, pages: Tensor, position: int) -> Tensor:
    """The state before the block that starts at this position."""
    return states[pages[position // PAGE_TOKENS - 1]] if position else torch.zeros_like(states[0])


def _keep(states: Tensor, pages: Tensor, position: int, state: Tensor) -> None:
    if (page := pages[position // PAGE_TOKENS - 1]) != NO_PAGE:
        states[page] = state
