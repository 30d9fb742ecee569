"""Makes a CPU build of PyTorch believe that it has a CUDA device. Import this before torch."""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import os
import subprocess
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).with_suffix(".cpp")
CAPACITY = 1 << 40
MOST_FLOATS_HELD, MOST_INTEGERS_HELD = 1 << 12, 1 << 26  # as in hollow_cuda.cpp, holds_values
MASK_ALIGNMENT = 8


def build() -> Path:
    root = Path(str(importlib.metadata.distribution("torch").locate_file("torch")))
    stamp = hashlib.sha1(SOURCE.read_bytes() + (root / "version.py").read_bytes()).hexdigest()[:12]
    library = Path(sys.prefix) / f"hollow_cuda-{stamp}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")  # other traces may be building it too
        headers = [f"-I{root}/include", f"-I{sys.prefix}/include"]
        links = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib:{sys.prefix}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(
            ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", SOURCE, "-o", partial, *headers, *links], check=True
        )
        partial.replace(library)
    return library


native = ctypes.CDLL(str(build()))
native.hollow_install()

import torch  # noqa: E402

from validation.tracer import workspaces  # noqa: E402
from validation.tracer.streams import log_streams  # noqa: E402

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")


def mark(text: str) -> None:
    native.hollow_mark(text.encode())


def mark_storage(tensor: torch.Tensor, text: str) -> None:
    native.hollow_mark_storage(ctypes.c_void_p(tensor.untyped_storage()._cdata), text.encode())


def write_log(path: Path) -> None:
    native.hollow_write(bytes(path))


def returning(answer: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


class Inert:
    """An in-place kernel or a profiler: all of its work has already finished."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return returning(True)


class InertContext(contextlib.nullcontext[None]):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()


def pretend_to_be_an_a100() -> None:
    properties = types.SimpleNamespace(
        name="hollow",
        major=8,
        minor=0,
        total_memory=CAPACITY,
        multi_processor_count=108,
        memory_clock_rate=1593000,
        memory_bus_width=5120,
    )
    meters = ["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"]
    commands = ["_lazy_init", "init", "set_device", "manual_seed", "manual_seed_all", "set_rng_state"]
    commands += ["reset_peak_memory_stats", "reset_max_memory_allocated"]
    answers: dict[str, object] = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "get_device_properties": properties,
        "get_device_capability": (8, 0),
        "get_device_name": "hollow",
        "mem_get_info": (CAPACITY, CAPACITY),
        "memory_stats": {},
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(meters, 0),
        **dict.fromkeys(commands),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, returning(answer))
    log_streams(mark, mark_storage)
    torch.cuda.empty_cache = lambda: mark("empty_cache")
    torch.cuda.device = InertContext
    torch.cuda.nvtx._nvtx = Inert()

    def pin(self: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        self.untyped_storage().was_pinned = True  # Its views are pinned too.
        return self

    torch.Tensor.pin_memory = pin
    torch.Tensor.is_pinned = lambda self, *args, **kwargs: hasattr(self.untyped_storage(), "was_pinned")
    torch.autograd.set_multithreading_enabled(False)


def marked_after_backward(output: torch.Tensor, text: str) -> torch.Tensor:
    if output.grad_fn:
        output.grad_fn.register_hook(lambda *gradients: mark(text))
    return output


def attention_as_on_an_a100(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Flash without a mask, and memory-efficient with one."""
    if attn_mask is None and q.dtype != torch.float32 and q.shape[-1] == v.shape[-1] <= 256:
        output = aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
        return marked_after_backward(output, workspaces.of_flash(q.detach().transpose(1, 2), k.shape[1], len(q)))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=q.dtype, device=q.device))
    if q.shape[1] != k.shape[1]:
        return aten._scaled_dot_product_attention_math(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True
        )[0]
    if attn_mask is not None:
        if missing := -k.shape[2] % MASK_ALIGNMENT:  # The kernel wants aligned rows (attention.cpp, preprocess_mask).
            attn_mask = torch.nn.functional.pad(attn_mask, (0, missing))[..., : k.shape[2]]
        attn_mask = attn_mask.expand(q.shape[0], q.shape[1], q.shape[2], k.shape[2])
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    output = aten._scaled_dot_product_efficient_attention(q, k, v, attn_mask, trains, dropout_p, is_causal, scale=scale)
    return marked_after_backward(output[0], workspaces.of_efficient(q))


def size_masked_selections() -> None:
    """A result's shape may depend on a mask's values, which meta kernels cannot see."""
    index = torch.library.get_kernel(aten.index.Tensor, "CUDA")

    def positions(by: torch.Tensor | None) -> Any:
        if by is None or by.dtype != torch.bool:
            return [by]
        if by.numel() <= MOST_INTEGERS_HELD:
            return by.nonzero().unbind(1)
        # Only an expanded mask can be this large and still have values.
        stored = by[tuple(slice(None if stride else 1) for stride in by.stride())]
        count = int(stored.sum()) * (by.numel() // stored.numel())
        return by.new_empty((count, by.dim()), dtype=torch.long).unbind(1)

    def index_by_positions(keys: object, self: torch.Tensor, indices: list[torch.Tensor | None]) -> torch.Tensor:
        return index.call_boxed(keys, self, [position for by in indices for position in positions(by)])

    library.impl(aten.index.Tensor, index_by_positions, "CUDA", with_keyset=True)
    library.impl("masked_select", lambda self, mask: self.new_empty(int(mask.expand(self.shape).cpu().sum())), "CUDA")


def join_chunks_without_padded_copies() -> None:
    """CUDA's kernel writes the padding itself (native/cuda/TensorShape.cu, _chunk_cat_out_cuda)."""
    generic = torch.library.get_kernel(aten._chunk_cat.out, "CUDA")

    def chunk_cat(keys: object, tensors: list[torch.Tensor], dim: int, chunks: int, *, out: torch.Tensor) -> Any:
        if out.numel() > MOST_FLOATS_HELD and all(tensor.is_contiguous() for tensor in tensors):
            return out
        return generic.call_boxed(keys, tensors, dim, chunks, out=out)

    library.impl(aten._chunk_cat.out, chunk_cat, "CUDA", with_keyset=True)


def route_experts_evenly() -> None:
    def topk(self: torch.Tensor, k: int, *args: object) -> tuple[torch.Tensor, torch.Tensor]:
        shape = (*self.shape[:-1], k)
        values = self.new_empty(shape)
        return values, (torch.arange(values.numel()) % self.shape[-1]).view(shape).to(self.device)

    def histc(self: torch.Tensor, *args: int) -> torch.Tensor:  # the CPU kernel takes no integers
        return torch.histc(self.cpu().float(), *args).to(self.device, self.dtype)

    library.impl("topk", topk, "CUDA")
    library.impl("histc", histc, "CUDA")


def resize_storages_in_place() -> None:
    on_host = torch.UntypedStorage.resize_

    def resize(self: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if not self.is_cuda:
            return on_host(self, size)
        native.hollow_resize(ctypes.c_void_p(self._cdata), ctypes.c_size_t(size))
        return self

    def clone(self: torch.UntypedStorage) -> torch.UntypedStorage:
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(self).clone().untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize, clone


os.environ["DS_ACCELERATOR"] = "cuda"
pretend_to_be_an_a100()
for key in ("AutogradCUDA", "CUDA"):  # inference mode passes over the first
    library.impl("scaled_dot_product_attention", attention_as_on_an_a100, key)
size_masked_selections()
join_chunks_without_padded_copies()
route_experts_evenly()
resize_storages_in_place()
