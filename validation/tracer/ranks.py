"""Makes this process rank 0 of a job whose other ranks do not exist."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import _init_utils
from torch.testing._internal.distributed.fake_pg import FakeStore

RANKS_PER_NODE = 8


def reduce_in_place(state: object, bucket: Any) -> Any:
    """The fake group's own futures hold no result."""
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def join_job_of(devices: int) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(devices), LOCAL_WORLD_SIZE=str(devices))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", FORCE_TORCHRUN="1")
    dist.init_process_group("fake", rank=0, world_size=devices, store=FakeStore())  # opens no socket
    torch.nn.parallel.distributed._verify_param_shape_across_processes = lambda *args, **kwargs: None
    dist.Logger.set_runtime_stats_and_log = lambda self: None
    gather = dist.all_gather_into_tensor
    construct = torch.nn.parallel.DistributedDataParallel.__init__

    def gather_flat(output_tensor: torch.Tensor, input_tensor: torch.Tensor, *args: object, **kwargs: object) -> Any:
        """The fake group, unlike NCCL, minds the shapes."""
        return gather(output_tensor.view(-1), input_tensor.view(-1), *args, **kwargs)

    def gather_objects(objects: list[object], own: object, *args: object, **kwargs: object) -> None:
        """A hollow tensor cannot be pickled."""
        objects[:] = [own] * len(objects)

    def construct_with_hook(self: Any, *args: object, **kwargs: object) -> None:
        construct(self, *args, **kwargs)
        del reduce_in_place.__annotations__  # DDP checks any annotations against its own
        self.register_comm_hook(None, reduce_in_place)

    by_node = _init_utils._init_intra_and_inter_node_groups  # it counts the devices that it can see
    _init_utils._init_intra_and_inter_node_groups = lambda group, seen: by_node(group, min(devices, RANKS_PER_NODE))
    dist.all_gather_into_tensor = gather_flat
    dist.all_gather_object = gather_objects
    torch.nn.parallel.DistributedDataParallel.__init__ = construct_with_hook


def trust_tensor_parallel_batches() -> None:
    """AutoTP asks the absent ranks whether they have the same batch."""
    import deepspeed

    configure = getattr(deepspeed.DeepSpeedEngine, "_configure_tensor_parallel_states", None)

    def configure_without_check(self: Any, *args: object) -> None:
        if configure:
            configure(self, *args)
        self.first_dataloader_check.remove()

    deepspeed.DeepSpeedEngine._configure_tensor_parallel_states = configure_without_check
