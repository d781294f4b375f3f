"""Every private torch API that whynan touches, so that a torch upgrade has one place to break."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

_C: Any = torch._C


@contextmanager
def around_kernels(wrappers: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Route each named ATen op through `wrapper(kernel, *args, **kwargs)`, below autograd and any dispatch mode."""
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    library = torch.library.Library("aten", "IMPL")

    def routed(op: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        return lambda keys, *args, **kwargs: wrapper(functools.partial(op.redispatch, keys & below), *args, **kwargs)

    try:
        for name, wrapper in wrappers.items():
            op = getattr(torch.ops.aten, name).default
            library.impl(name, routed(op, wrapper), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()
