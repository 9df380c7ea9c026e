"""A device that is not the CPU, for machines that have none.

Its tensors wrap CPU tensors. As a GPU's do, they refuse to mix with CPU tensors or go to NumPy, and draw
from a generator of their own; and each time that the host would have to wait for them is recorded.
`install` changes torch for good, so it is for a process of the test's own.
"""

import contextlib
import functools
import traceback
import types
import unittest.mock

import torch
from torch import Tag
from torch.utils._python_dispatch import return_and_correct_aliasing

from stoker.engine.step import Stepper

NAME = "standin"
aten = torch.ops.aten
waits = []
"""The place of each wait, as "file:line"."""
_generator = torch.Generator()
_kept = []
# Their result, or its shape, depends on values.
_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "_unique2"}
_WAITING |= {"unique_dim", "unique_consecutive", "_linalg_check_errors", "multinomial"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        # A view of an ordinary tensor is an ordinary one in inference mode too.
        ordinary = torch.is_inference_mode_enabled() and not values.is_inference()
        with torch.inference_mode(False) if ordinary else contextlib.nullcontext():
            tensor = cls._make_wrapper_subclass(cls, values.shape, device=torch.device(NAME, 0), **layout)
        tensor.values_ = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if any(kind is not cls for kind in types):
            return NotImplemented  # a DTensor comes first
        if torch.is_inference_mode_enabled() and operation._can_decompose():  # it leaves such as `to` whole
            return operation.decompose(*args, **kwargs or {})
        return _run(operation, args, kwargs or {})

    def __tensor_flatten__(self):  # so that Module.to keeps each parameter's identity
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["values_"])

    def untyped_storage(self):  # which FSDP2 frees and allocates
        return self.values_.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.values_})"


def _wait():
    frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    ours = (frame for frame in frames if "/torch/" not in frame.filename and frame.filename != __file__)
    waits.append("{0.filename}:{0.lineno}".format(next(ours, frames[0])))


def _check(name, args, kwargs, on_host):
    """Raise where CUDA would, and record a wait where it would make one."""
    if name in ("copy_", "_to_copy"):
        target = args[0].device if name == "copy_" else kwargs.get("device") or args[0].device
        source, later = args[name == "copy_"], kwargs.get("non_blocking") or args[2:] == (True,)
        if source.device.type != target.type and not later:
            _wait()
        return
    if name in _INDEXING and isinstance(args[0], OnDevice):
        indices = [index for index in args[1] if index is not None]
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
        filled = name != "index" and len(indices) == 1 and args[2].is_cpu  # which becomes masked_fill
        if any(index.is_cpu or (index.dtype == torch.bool and not filled) for index in indices):
            _wait()
    if any(tensor.ndim or (name.endswith("_") and tensor is args[0]) for tensor in on_host):
        raise RuntimeError(f"Expected all tensors of {name} on one device, but found {NAME}:0 and cpu.")
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _wait()
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} expected a generator of {NAME}, but found one of cpu.")


@contextlib.contextmanager
def _own_generator():
    host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _run(operation, args, kwargs):
    given, on_host = {}, []
    stays = kwargs.get("device") is None or kwargs["device"].type == NAME

    def unwrapped(value):
        if isinstance(value, torch.Tensor):
            values = getattr(value, "values_", value)
            given[id(values)] = value
            on_host.extend([value] * (values is value))
            return values
        if isinstance(value, list | tuple):
            return [unwrapped(item) for item in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def wrapped(value):
        if isinstance(value, list | tuple):
            return type(value)(map(wrapped, value))
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given else OnDevice(value) if stays else value

    plain, named = unwrapped(args), {key: unwrapped(value) for key, value in kwargs.items()}
    _check(operation._opname, args, kwargs, on_host)
    draws, reshapes = (tag in operation.tags for tag in (Tag.nondeterministic_seeded, Tag.inplace_view))
    with _own_generator() if draws and stays else contextlib.nullcontext():
        result = wrapped(operation(*plain, **named))
    given.clear()  # the two functions are cycles, which would keep autograd's graph until a collection
    # Such as squeeze_, which changes the wrapper's shape too.
    return return_and_correct_aliasing(operation, args, kwargs, result) if reshapes else result


def _factory(operation, *args, **kwargs):
    return _run(operation, args, kwargs)


def _copy_from(source, target, non_blocking=False):
    """For torch.tensor(..., device=...), which goes around __torch_dispatch__."""
    _wait()
    getattr(target, "values_", target).copy_(getattr(source, "values_", source))
    return target


def _set_data(tensor, values):
    """FSDP2 moves a model by `tensor.data = tensor.to(device)`, which cannot change a tensor's class."""
    if not isinstance(values, OnDevice):
        return torch._C.TensorBase.data.__set__(tensor, values)
    moved = OnDevice(values.values_).requires_grad_(tensor.requires_grad)
    vars(moved).update(vars(tensor) | vars(moved), _is_param=isinstance(tensor, torch.nn.Parameter))
    return torch.utils.swap_tensors(tensor, moved)


@contextlib.contextmanager
def counting_steps():
    """Gives the waits of each training step taken inside."""
    by_step = []

    def counted(half, starts_step):
        def call(*arguments):
            before = len(waits)
            result = half(*arguments)
            by_step.append(waits[before:] if starts_step else by_step.pop() + waits[before:])
            return result

        return call

    halves = {"compute": counted(Stepper.compute, True), "update": counted(Stepper.update, False)}
    with unittest.mock.patch.multiple(Stepper, **halves):
        yield by_step


def install():
    module = types.ModuleType(NAME)
    for name in ("Stream", "Event", "stream", "current_stream", "synchronize", "set_device", "is_available"):
        setattr(module, name, getattr(torch.cpu, name))
    vars(module).update(
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed=_generator.manual_seed,
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
    )
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    for name in ("empty", "empty_strided", "arange", "eye", "linspace", "logspace", "randperm"):
        for operation in (getattr(getattr(aten, name), kind) for kind in getattr(aten, name).overloads()):
            if "device" in (argument.name for argument in operation._schema.arguments):
                library.impl(operation, functools.partial(_factory, operation), "PrivateUse1")
    library.impl(aten._copy_from.default, _copy_from, "PrivateUse1")
    torch.Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)
    torch.autograd.set_multithreading_enabled(False)
