"""Lets DeepSpeed and megatron-core train in real float16 on a CPU, so that the examples run anywhere.

With a GPU none of these workarounds is applied, and a script of your own needs none of them.
"""

import atexit
import contextlib
import functools
import os
import tempfile

import torch

import whynan

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def join_ranks():
    """Join the ranks that a launcher has started, or else run as the only one."""
    if torch.distributed.is_initialized():
        return
    os.environ.setdefault("LOCAL_RANK", "0")
    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        _until_exit(whynan.emulate())
    backend = "nccl" if ON_GPU else "gloo"
    if "RANK" in os.environ:
        torch.distributed.init_process_group(backend)
    else:
        os.environ.update(RANK="0", WORLD_SIZE="1")
        folder = _until_exit(tempfile.TemporaryDirectory())
        torch.distributed.init_process_group(backend, init_method=f"file://{folder}/store", rank=0, world_size=1)


def start_deepspeed():
    """Import and return `deepspeed`, ready for `initialize`."""
    if not ON_GPU:
        os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    if not ON_GPU:
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would take minutes to compile
    join_ranks()
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
    return deepspeed


@functools.lru_cache(maxsize=1)
def start_megatron(**parallel_sizes):
    """Set up megatron-core's process groups, anew if the sizes have changed."""
    join_ranks()
    from megatron.core import parallel_state, tensor_parallel

    if not ON_GPU:
        _answer_for_cuda()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**parallel_sizes)
    if ON_GPU:
        tensor_parallel.model_parallel_cuda_manual_seed(0)


@functools.cache
def _answer_for_cuda():
    """megatron-core asks for CUDA by name."""
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    def on_cpu(create):
        return lambda *args, **kwargs: create(*args, **kwargs | {"device": "cpu"} if "device" in kwargs else kwargs)

    def type_name(tensor, *args, own=torch.Tensor.type, **kwargs):
        return own(tensor, *args, **kwargs) if args or kwargs else own(tensor).replace("torch.", "torch.cuda.")

    torch.tensor, torch.zeros, torch.Tensor.type = on_cpu(torch.tensor), on_cpu(torch.zeros), type_name
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda device=None: None
    CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()


def _until_exit(context):
    atexit.register(context.__exit__, None, None, None)
    return context.__enter__()
