"""A `Device` on the CPU. Its graphs replay frozen launches, as a GPU's do."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import torch
import triton.language as tl
from torch.nn import functional
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_patched_modules = set()


class InterpretedDevice:
    place = torch.device("cpu")
    kind, name = "sm90", None
    shared_bytes = 227 << 10
    has_fp8, multiprocessor_count = True, 4
    compute_stream = nullcontext

    def __init__(self):
        _mend_bf16()
        _mend_loops()
        _patch_once_a_launch()
        self._recording = None
        self._one_at_a_time = threading.Lock()  # the interpreter's state is global
        self._waiter = ThreadPoolExecutor(1)

    def launch(self, kernel, grid, *arguments, **named):
        self.call(partial(kernel[grid], *arguments, **named))

    def call(self, work):
        if self._recording is not None:
            return self._recording.append(work)
        with self._one_at_a_time, np.errstate(all="ignore"):
            _patched_modules.clear()
            return work()

    def linear(self, out, x, weight, bias):
        assert out.dtype == x.dtype or bias is None
        bias = 0 if bias is None else bias.float()
        self.call(lambda: out.copy_(x.float() @ weight.float().T + bias))

    def scaled_linear(self, out, x, weight, bias):
        """torch's own check of the shapes, and its strides for scales."""
        meta = [each.to("meta") for each in (x[0], weight[0].T, x[1].T, weight[1])]
        torch._scaled_mm(*meta, out_dtype=out.dtype)
        assert x[1].is_contiguous() & weight[1].is_contiguous() & (len(out) % 4 == 0)

        def values(numbers, scales):
            return numbers.float() * scales.T.repeat_interleave(x[0].shape[1] // len(scales), 1)

        bias = 0 if bias is None else bias.float()
        self.call(lambda: out.copy_(values(*x) @ values(*weight).T + bias))

    def can_attend(self, queries, keys, values):
        return True

    def attend(self, queries, keys, values, is_causal, scale):
        assert self._recording is None
        assert all(each.is_contiguous() for each in (queries, keys, values))
        assert len(queries) == len(keys) or not is_causal
        size = max(keys.shape[2], values.shape[2])  # torch's kernel for the CPU wants one size
        heads = (
            functional.pad(each.float(), (0, size - each.shape[2]))[None].transpose(1, 2)
            for each in (queries, keys, values)
        )
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, sums = attention(*heads, is_causal=is_causal, scale=scale)
        out = out[0].transpose(0, 1)[..., : values.shape[2]]
        return out.to(queries.dtype).contiguous(), sums[0].contiguous()

    def record(self, work):
        recorded = self._recording = []
        work()
        self._recording = None
        return lambda: [self.call(each) for each in recorded]

    def upload(self, target, source):
        assert self._recording is None
        target.view(-1).copy_(source.reshape(-1))

    def upload_rows(self, target, pieces):
        self.upload(target, torch.cat([torch.from_numpy(piece) for piece in pieces]))

    def download(self, source, convert):
        copy = self.fetch(source)
        # Late, so that the engine has time to plan ahead.
        return self._waiter.submit(lambda: time.sleep(0.05) or convert(copy))

    def fetch(self, source):
        assert self._recording is None
        return source.clone()

    def pinned(self, *shape):
        return torch.empty(shape, dtype=torch.uint8)

    def copy(self, target, source):
        target.copy_(source)

    def on_copy_stream(self, work):
        work()
        return lambda: None


@cache
def _mend_bf16():
    """Fix the interpreter's bf16, which it truncates and multiplies as integers."""
    plain_cast, plain_binary_op = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op

    def widened(x):
        if x.dtype.scalar == tl.float8e4nv:
            numbers = torch.tensor(x.data).view(torch.float8_e4m3fn).float()
            return TensorHandle(numbers.numpy(), tl.float32)
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(self, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return plain_cast(self, widened(source), dtype)
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)

    def dot(self, a, b, total, *options):
        # In float32, BLAS would give a row other bits in another place.
        product = widened(a).data.astype(np.float64) @ widened(b).data.astype(np.float64)
        return TensorHandle(product.astype(np.float32) + total.data, tl.float32)

    def binary_op(self, a, b, operation):
        if a.dtype.scalar != tl.bfloat16 or operation not in (np.add, np.subtract, np.multiply):
            return plain_binary_op(self, a, b, operation)
        return cast(self, plain_binary_op(self, widened(a), widened(b), operation), tl.bfloat16)

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot
    InterpreterBuilder.binary_op = binary_op


@cache
def _mend_loops():
    """Fix how the interpreter turns a loop's bounds into integers, which numpy 2.4 refuses."""
    plain = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        plain(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


@cache
def _patch_once_a_launch():
    """Stop the interpreter patching the language in each nested call: most of its time."""
    plain = interpreter._patch_lang

    def patch(function):
        if function.__module__ in _patched_modules:
            return None
        _patched_modules.add(function.__module__)
        return plain(function)

    interpreter._patch_lang = patch
