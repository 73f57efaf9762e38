"""A pytest plugin that adds the device "sim", with the limits of both CUDA and MPS, and no hardware.

Its tensors hold ordinary ones. They refuse to mix with those on the processor, to hold float64, or to run an
operator that PyTorch has no MPS kernel for. Products are rounded as by TensorFloat-32, and it has its own generator.
It cannot be taken out of a process again, so `test_simulated.py` starts one for it.
"""

import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import torchgen
import yaml
from tensor_float import rounded_arguments
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten
generator = torch.Generator().manual_seed(1)


class Backend(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        generator.manual_seed(seed + 1)

    def get_rng_state(self, device=None):
        return generator.get_state()

    def set_rng_state(self, state, device=None):
        generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        pass


backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
DEVICE = torch.device("sim", 0)
os.environ["UQCONVERT_TEST_DEVICE"] = "sim"
# A parameter keeps its identity when its module moves, as it does with a real device.
torch.__future__.set_swap_module_params_on_conversion(True)
_foreach_utils._get_foreach_kernels_supported_devices = lambda: ["cuda"]


def _swap(first, second):
    """torch's own refuses a tensor of which there are views. They keep the old values, as on a real device."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


torch.utils.swap_tensors = _swap


def _without_mps_kernel():
    default = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(Path(os.environ.get("NATIVE_FUNCTIONS", default)).read_text(), yaml.CSafeLoader)
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def keys(entry):
        delegate = by_name.get(entry.get("structured_delegate"), {})
        return " ".join([*entry.get("dispatch", {}), *delegate.get("dispatch", {})]).replace(",", "").split()

    return {
        name
        for name, entry in by_name.items()
        if "CPU" in keys(entry)
        and not any(key == "MPS" or key.startswith("Composite") for key in keys(entry))
    }


NOT_ON_MPS = _without_mps_kernel()
# Their indices may be on the processor.
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
COPYING = (aten.copy_.default, aten._foreach_copy_.default)


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The simulated device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})

    @property
    def data(self):
        return SimulatedTensor(self.held.detach())

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held = other.held

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.held.tolist()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=DEVICE)

    def __deepcopy__(self, memo):
        twin = SimulatedTensor(self.held.clone()).requires_grad_(self.requires_grad)
        vars(twin).update({name: value for name, value in vars(self).items() if name != "held"})
        return memo.setdefault(id(self), twin)

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def __format__(self, spec):
        return format(self.held, spec)

    def __repr__(self):
        return f"SimulatedTensor({self.held})"


def _each(function, value):
    """pytree's map takes longer than most operators do."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)([_each(function, each) for each in value]) if type(value) in (list, tuple) else value


def _held(tensor):
    return tensor.held if isinstance(tensor, SimulatedTensor) else tensor


@cache
def _facts(operator):
    """Looking them up at each call takes longer than most operators do."""
    schema = operator._schema
    return SimpleNamespace(
        on_mps=operator.name().removeprefix("aten::") not in NOT_ON_MPS,
        copies=operator in COPYING,
        indexes=operator in INDEXING,
        writes=schema.is_mutable,
        aliases=any(each.alias_info is not None for each in (*schema.arguments, *schema.returns)),
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
    )


def _check(operator, facts, args, kwargs):
    if not facts.on_mps:
        raise NotImplementedError(f"MPS has no kernel for {operator}.")
    if kwargs.get("generator") is not None:
        raise RuntimeError("A generator of the processor's cannot draw on the simulated device.")
    if facts.copies:
        return
    written = args[0] if facts.writes else None

    def check(value):
        if value.is_cpu and (value.ndim or value is written):
            raise RuntimeError(f"{operator} got tensors on both the simulated device and the processor.")

    _each(check, args[:1] + args[2:] if facts.indexes else (*args, *kwargs.values()))


def _run(operator, *args, **kwargs):
    if operator is aten._has_compatible_shallow_copy_type.default:
        return type(args[0]) is type(args[1])
    _check(operator, facts := _facts(operator), args, kwargs)
    plain, options = _each(_held, args), {name: _each(_held, each) for name, each in kwargs.items()}
    leaves = options.get("device") is not None and options["device"].type == "cpu"
    options |= {"device": "cpu"} if "device" in options else {}
    if facts.is_random:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            result = operator(*plain, **options)
            generator.set_state(torch.get_rng_state())
    else:
        result = operator(*rounded_arguments(operator, plain), **options)
    if operator is aten.copy_.default:
        return args[0]
    if leaves or result is None:
        return result
    result = _each(SimulatedTensor, result)
    return return_and_correct_aliasing(operator, args, kwargs, result) if facts.aliases else result


def _from_python_values(make):
    """These functions fill their tensor without the dispatcher."""

    def made(data, dtype=None, device=None, **options):
        if device is None or torch.device(device).type != "sim":
            return make(data, dtype=dtype, device=device, **options)
        return (
            data.to(dtype or data.dtype) if isinstance(data, torch.Tensor) else make(data, dtype=dtype)
        ).to(DEVICE)

    return made


torch.tensor, torch.as_tensor = _from_python_values(torch.tensor), _from_python_values(torch.as_tensor)
everything, factories = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
everything.fallback(_run, "PrivateUse1")
everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for packet in (aten.empty, aten.empty_strided, aten.arange, aten.eye, aten.linspace, aten.rand, aten.randn):
    for name in set(packet.overloads()) & {
        "default",
        "memory_format",
        "start",
        "start_step",
        "m",
        "generator",
    }:
        overload = getattr(packet, name)
        factories.impl(
            overload, lambda *args, op=overload, **kwargs: _run(op, *args, **kwargs), "PrivateUse1"
        )
