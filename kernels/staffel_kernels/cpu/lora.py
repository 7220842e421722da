"""LoRA adapters: the wrapper of native/kernels/lora.c."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from staffel_kernels.cpu.arguments import Field, Structs, checked, indices_field, rows_field
from staffel_kernels.cpu.packer import Packer
from staffel_kernels.interface.batch import Rows
from staffel_kernels.interface.shapes import MAX_LORA_RANK
from staffel_kernels.interface.weights import LoraPart

_RANK_RUN, _COLUMN_RUN = 4, 64
_NO_PART: Field = (None, None, 0, 0, 0, 0, 0.0)


class CpuLora:
    def __init__(self, packer: Packer, adapters: Sequence[Sequence[LoraPart]]) -> None:
        parts = [part for each in adapters for part in each]
        self._packer, self._adapter_count = packer, len(adapters)
        self._part_count = max(map(len, adapters))
        self._input_count = parts[0].down.shape[1]
        self._output_count = max(part.first_output + len(part.up) for part in parts)
        self._parts = Structs(
            self._field(each[number]) if number < len(each) else _NO_PART
            for each in adapters
            for number in range(self._part_count)
        )

    def add(self, out: Rows, x: Rows, adapters: Tensor) -> None:
        self._packer.launcher.launch(
            "lora",
            out=rows_field("out", out, max(self._output_count, out.values.shape[-1])),
            x=rows_field("x", x, self._input_count),
            adapters=indices_field("adapters", adapters),
            parts=self._parts,
            adapter_count=self._adapter_count,
            part_count=self._part_count,
        )

    def _field(self, part: LoraPart) -> Field:
        outputs, rank = part.up.shape
        if rank > MAX_LORA_RANK or part.first_output < 0:
            raise ValueError(f"a rank must be at most {MAX_LORA_RANK}, and an output at least 0")
        is_bf16 = part.down.dtype == part.up.dtype == torch.bfloat16
        dtype = torch.bfloat16 if is_bf16 else torch.float32
        down = checked("down", part.down.to(dtype).contiguous(), dtype, rank, self._input_count)
        down, up = _in_runs(down), _in_runs(part.up.T.to(dtype))
        # The down projection is read a run of ranks at a time, and the other a run of outputs.
        down, up = down.permute(0, 2, 1, 3).contiguous(), up.permute(2, 0, 1, 3).contiguous()
        self._packer.weight_bytes += down.nbytes + up.nbytes
        return (
            down,
            up,
            is_bf16,
            len(down) * _RANK_RUN,
            part.first_output,
            outputs,
            float(part.scale),
        )


def _in_runs(matrix: Tensor) -> Tensor:
    """Pad [rank, columns] with zeros, and split both axes into runs."""
    rank, columns = matrix.shape
    padded = functional.pad(matrix, (0, -columns % _COLUMN_RUN, 0, -rank % _RANK_RUN))
    return padded.reshape(-1, _RANK_RUN, padded.shape[1] // _COLUMN_RUN, _COLUMN_RUN)
