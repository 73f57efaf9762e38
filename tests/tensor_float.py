"""TensorFloat-32 on the processor: the factors of a float32 product keep 10 bits of their 23."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# Where each operator has its factors.
FACTORS = {
    aten.convolution.default: (0, 1),
    aten.mm.default: (0, 1),
    aten.bmm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.baddbmm.default: (1, 2),
}


def rounded(x):
    if x.dtype != torch.float32:
        return x
    return ((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def rounded_arguments(operator, args):
    places = FACTORS.get(operator, ())
    return [rounded(each) if place in places else each for place, each in enumerate(args)]


class TensorFloat32(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*rounded_arguments(operator, args), **kwargs or {})
