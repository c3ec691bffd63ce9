"""A stand-in for a GPU, on a CPU build of torch. Import it first, in a process of its own.

Its tensors compute on the CPU, and refuse to mix with the CPU's as CUDA's do. ddw is imported with
every "cuda" in its source changed to the stand-in's name, so it takes the paths that it takes on a
GPU. `ledger` counts operations, uploads and waits by source line. The stand-in says nothing about
NCCL, cuDNN, streams, memory or speed.
"""

import ast
import os
import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from types import SimpleNamespace

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME = "standin"
aten = torch.ops.aten
ledger = Counter()  # of (kind, source line)
clock = SimpleNamespace(computing=0.0)  # CPU seconds that stand for the device's own work
capture = threading.local()  # its `graph` is the one that this thread is capturing

# The host must know their answer, or the size of their answer.
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}
_WAITING |= {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "unique_dim"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar", "lift_fresh", "_has_compat")


class Graph:
    """As a CUDA graph, it repeats operations on the same memory and with the same numbers."""

    def __init__(self):
        self._calls, self._made, self._borrowed = [], {}, []

    def record(self, operation, tensors, args, kwargs, results):
        self._borrowed += [weakref.ref(one) for one in tensors if id(one.held) not in self._made]
        results = [one for one in tree_leaves(results) if isinstance(one, torch.Tensor)]
        self._made |= {id(one): one for one in results}
        given = {one.held.untyped_storage().data_ptr() for one in tensors}
        fresh = [one for one in results if one.untyped_storage().data_ptr() not in given]
        if fresh or operation._schema.is_mutable:
            self._calls.append((operation, args, kwargs, fresh))

    def forget_results(self):
        """A real capture computes nothing."""
        for *_, results in self._calls:
            for result in results:
                result.untyped_storage().fill_(255)

    def replay(self):
        count("operation")
        count("replay")
        began = time.thread_time()
        assert all(one() is not None for one in self._borrowed), "the graph reads freed memory"
        with torch.no_grad():
            for operation, args, kwargs, kept in self._calls:
                results = tree_leaves(_computed(operation, args, kwargs))
                for old, new in zip(kept, (r for r in results if r is not None), strict=False):
                    old.copy_(new)
        clock.computing += time.thread_time() - began


class Backend(backend_registration._DummyBackendModule):
    """What ddw finds in place of `torch.cuda`: H100s, as many as CUDA_VISIBLE_DEVICES names."""

    DeferredCudaCallError = torch.cuda.DeferredCudaCallError
    CUDAGraph = Graph

    def _cards(self):
        return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")

    def device_count(self):
        return len(self._cards())

    def get_device_properties(self, device):
        return SimpleNamespace(uuid=self._cards()[getattr(device, "index", device)])

    def get_device_capability(self, device=None):
        return 9, 0

    def mem_get_info(self, device=None):
        return 79 * 2**30, 80 * 2**30

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        count("wait")

    def Stream(self):
        return SimpleNamespace(wait_stream=lambda other: None)

    current_stream = Stream

    def stream(self, stream):
        return nullcontext()

    @contextmanager
    def graph(self, graph, stream, capture_error_mode):
        self.synchronize()
        capture.graph = graph
        try:
            yield
        finally:
            capture.graph = None
        graph.forget_results()

    def set_device(self, device):
        pass

    def empty_cache(self):
        pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        held = held.resolve_conj().resolve_neg()
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=torch.device(NAME, 0), **layout
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, *args, **(kwargs or {}))

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()


def count(kind):
    if kind in ("wait", "upload") and getattr(capture, "graph", None):
        raise RuntimeError("operation not permitted when stream is capturing")
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("ddw."):
        frame = frame.f_back
    ledger[kind, f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "?"] += 1


def _dispatch(operation, *args, **kwargs):
    began = time.thread_time()
    name, target = operation.overloadpacket.__name__, kwargs.get("device")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    to_host = target is not None and target.type == "cpu"
    _account(operation, name, args, kwargs, tensors, to_host)

    given = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    args, kwargs = tree_map(
        lambda leaf: leaf.held if isinstance(leaf, OnDevice) else leaf, (args, kwargs)
    )
    results = _computed(operation, args, kwargs)
    if graph := getattr(capture, "graph", None):
        on_device = [one for one in tensors if isinstance(one, OnDevice)]
        graph.record(operation, on_device, args, kwargs, results)

    def placed(result):
        if not isinstance(result, torch.Tensor) or to_host:
            return result
        changed = operation._schema.is_mutable and id(result) in given
        return given[id(result)] if changed else OnDevice(result)

    results = tree_map(placed, results)
    clock.computing += time.thread_time() - began
    return results


def _computed(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    with torch._C._AutoDispatchBelowADInplaceOrView():
        narrow = name.startswith("convolution") and args[0].dtype == torch.bfloat16
        results = _in_float32(operation, args) if narrow else operation(*args, **kwargs)
        if name.startswith("convolution") and "backward" not in name and args[0].stride(1) == 1:
            results = results.movedim(1, -1).contiguous().movedim(-1, 1)  # as cuDNN does
    return tree_map_only(torch.Tensor, lambda one: one.resolve_conj().resolve_neg(), results)


def _in_float32(operation, args):
    """On the CPU, torch gets the bfloat16 gradients of tiny volumes wrong."""
    results = operation(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
    return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, results)


def _account(operation, name, args, kwargs, tensors, to_host):
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice)]
    if name == "copy_" and on_host:
        destination, source, *asynchronous = args
        if isinstance(destination, OnDevice):
            count("upload")
        pinned = getattr(on_host[0].untyped_storage(), "pinned", False)
        if not (source is on_host[0] and pinned and any([*asynchronous, *kwargs.values()])):
            count("wait")
        return
    if name in _INDEXING and isinstance(args[0], OnDevice):
        for index in (index for index in args[1] if index is not None):
            if not isinstance(index, OnDevice):
                count("upload")
            if not isinstance(index, OnDevice) or index.dtype == torch.bool:
                count("wait")
    elif name != "_has_compatible_shallow_copy_type":
        changes_host = operation._schema.is_mutable and on_host and tensors[0] is on_host[0]
        if changes_host or any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    if name in _WAITING or (to_host and name == "_to_copy"):
        count("wait")
    if not (operation.is_view or name.startswith(_NO_KERNEL)):
        count("operation")


def _pinned(tensor):
    if isinstance(tensor, OnDevice):
        raise RuntimeError("Only tensors on the CPU can be pinned")
    tensor = tensor.clone()
    tensor.untyped_storage().pinned = True
    return tensor


def _autocast(operation, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(key):
        cast = [one.to(dtype) if isinstance(one, torch.Tensor) else one for one in args]
        return operation(*cast, **kwargs)


def _register_device():
    """The libraries, whose kernels last as long as they do."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.pin_memory = _pinned
    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    makers = [aten.empty.memory_format, aten.empty_strided.default, aten.linspace.default]
    makers += [aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default]
    for operation in (*makers, aten.copy_.default, aten._local_scalar_dense.default):
        kernels.impl(operation, partial(_dispatch, operation), "PrivateUse1")
    others.fallback(_dispatch, "PrivateUse1")
    # As in ATen/autocast_mode.h, for what the networks use.
    casts = dict.fromkeys((aten.conv3d.default, aten.conv_transpose3d.input))
    casts |= dict.fromkeys((aten.conv2d.default, aten.conv_transpose2d.input))
    widened = aten.group_norm.default, aten.upsample_nearest3d.default
    casts |= dict.fromkeys((*widened, aten.upsample_trilinear3d.default), torch.float32)
    for operation, dtype in casts.items():
        kernels.impl(operation, partial(_autocast, operation, dtype), "AutocastPrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return kernels, others


def _register_with_lightning():
    from lightning_fabric.accelerators import ACCELERATOR_REGISTRY, CPUAccelerator

    class Accelerator(CPUAccelerator):
        parse_devices = staticmethod(lambda indices: indices)
        get_parallel_devices = staticmethod(lambda indices: [torch.device(NAME, 0)])
        setup_device = staticmethod(lambda device: None)

    ACCELERATOR_REGISTRY.register(NAME, Accelerator)


class _Renaming(ast.NodeTransformer):
    def visit_Constant(self, node):
        if node.value in ("cuda", "cuda:"):
            node.value = node.value.replace("cuda", NAME)
        return node

    def visit_Attribute(self, node):
        if node.attr == "cuda" and getattr(node.value, "id", None) == "torch":
            node.attr = NAME
        return self.generic_visit(node)


class _RenamingLoader(SourceFileLoader):
    def get_code(self, name):
        tree = _Renaming().visit(ast.parse(self.get_source(name)))
        return compile(tree, self.path, "exec", dont_inherit=True)


class _RenamingFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name.startswith("ddw.") else None
        if spec:
            spec.loader = _RenamingLoader(name, spec.origin)
        return spec


assert "ddw" not in sys.modules, "import the stand-in before ddw"
_libraries = _register_device()
_register_with_lightning()
sys.meta_path.insert(0, _RenamingFinder)
