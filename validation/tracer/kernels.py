"""Stands in for compiled kernels. The Python around them is the library's own, and so are its allocations."""

import importlib.util
import sys
import types
from typing import Any
from unittest import mock

import torch

from validation.tracer import hollow_cuda, workspaces
from validation.tracer.hollow_cuda import Inert, returning


def skip_deepspeed_kernels() -> None:
    from transformers.utils import is_torch_cuda_available

    is_torch_cuda_available()  # it remembers its first answer
    with mock.patch("torch.cuda.is_available", returning(False)):  # or importing it looks for nvcc
        from deepspeed.ops import op_builder

    for builder in (op_builder.CPUAdamBuilder, op_builder.FusedAdamBuilder):  # both work in place
        builder.load = returning(Inert())

    from deepspeed.runtime import bf16_optimizer

    norm = bf16_optimizer.get_global_norm_of_tensors  # it insists on more than the 0 that hollow gradients give
    bf16_optimizer.get_global_norm_of_tensors = lambda *args, **kwargs: norm(*args, **kwargs) + 1

    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    # Where the card has room, DeepSpeed flattens the weights on it. A full card takes the way through the host.
    CUDA_Accelerator.available_memory = returning(0)


def keep_dora_finite() -> None:
    """Hollow weights have a norm of 0. Dividing by it makes NaNs, and DeepSpeed then skips its steps."""
    from peft.tuners.lora.dora import DoraLinearLayer

    norm = DoraLinearLayer.get_weight_norm

    def nonzero_norm(*args: object, **kwargs: object) -> torch.Tensor:
        result: torch.Tensor = norm(*args, **kwargs)
        result.data.fill_(1)
        return result

    DoraLinearLayer.get_weight_norm = nonzero_norm


def flash_forward(q: torch.Tensor, *args: object) -> tuple[torch.Tensor, ...]:
    """What flash_api.cpp returns: the output, its log-sum-exp, no probabilities, and the generator's state."""
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("flash-attn takes only 16-bit tensors")
    rows = (q.shape[0], q.shape[2], q.shape[1]) if q.dim() == 4 else (q.shape[1], q.shape[0])
    return (
        torch.empty_like(q),
        q.new_empty(rows, dtype=torch.float32),
        q.new_empty(0),
        q.new_empty(2, dtype=torch.int64),
    )


def flash_backward(dout: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """The caller has made the three gradients."""
    query, key = args[:2]
    sequences = len(args[8]) - 1 if query.dim() == 3 else len(query)
    hollow_cuda.mark(workspaces.of_flash(query, key.shape[-2], sequences))
    return *args[5:8], dout.new_empty(0, dtype=torch.float32)


def skip_flash_attention_kernels() -> None:
    kernels = types.ModuleType("flash_attn_2_cuda")
    vars(kernels).update(fwd=flash_forward, varlen_fwd=flash_forward, bwd=flash_backward, varlen_bwd=flash_backward)
    sys.modules[kernels.__name__] = kernels
    torch.version.cuda = "12.8"  # transformers offers flash-attn to CUDA builds only
    sys.modules["flash_attn.ops.triton.rotary"] = mock.Mock()  # imported by transformers 4.51, and never called
    helpers = "transformers.modeling_flash_attention_utils"  # looks for flash-attn as it is imported
    if importlib.util.find_spec(helpers):
        importlib.import_module(helpers)


def skip_triton_kernels() -> None:
    """Those of Liger and flash-linear-attention."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.JITFunction.run = triton.runtime.Autotuner.run = returning(None)
    properties = {"multiprocessor_count": 108, "max_shared_mem": 166912}
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_target=returning(GPUTarget("cuda", 80, 32)),
            get_current_device=returning(0),
            get_benchmarker=returning(None),
            utils=types.SimpleNamespace(get_device_properties=returning(properties)),
        )
    )


def skip_bitsandbytes_kernels() -> None:
    """Its library's functions write into tensors that the Python has made, and return 0."""
    torch._C._cuda_getCurrentRawStream = returning(0)
    import bitsandbytes

    class Library:
        def __getattr__(self, name: str) -> Any:
            return returning(0)

    for module in (bitsandbytes.cextension, bitsandbytes.functional, bitsandbytes.cuda_ops):
        module.lib = Library()
    for table in (bitsandbytes.cuda_ops.str2optimizer32bit, bitsandbytes.cuda_ops.str2optimizer8bit_blockwise):
        table.update(dict.fromkeys(table, (returning(0),) * 3))


def skip_kernels(uses_flash_attention: bool) -> None:
    if importlib.util.find_spec("triton"):
        skip_triton_kernels()
    if importlib.util.find_spec("bitsandbytes"):
        skip_bitsandbytes_kernels()
    if uses_flash_attention:
        skip_flash_attention_kernels()
    else:
        sys.modules["flash_attn"] = None  # type: ignore[assignment]  # Gemma 2 would take it, were it installed.
    skip_deepspeed_kernels()
    if importlib.util.find_spec("peft.tuners.lora.dora"):
        keep_dora_finite()
