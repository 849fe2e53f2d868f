"""Tensors whose values are not simply their storage. Each is made from a plain one."""

import contextlib
import warnings

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only


class Wrapper(torch.Tensor):
    """It passes every op on to the tensor inside."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda own: own.inner, (args, kwargs or {}))
        result = op(*args, **kwargs)
        return cls(result) if op is torch.ops.aten.detach.default else result


class Hollow(Wrapper):
    """It passes on itself, though it has no data."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].inner)
        return torch.Tensor.__torch_dispatch__(op, types, args, kwargs or {})


def resized(tensor, share):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(int(share * tensor.nbytes))
    return tensor


def copy_on_write(tensor):
    copy = torch._lazy_clone(tensor)
    copy.source = tensor
    return copy


def escaped_from(transform):
    def escape(tensor):
        kept = []
        transform(lambda x: kept.append(x) or x.sum())(
            tensor[None] if transform is torch.vmap else tensor
        )
        return kept[0]

    return escape


def nested(tensor):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.nested.nested_tensor(list(torch.atleast_1d(tensor)))


def mkldnn(tensor):
    with contextlib.suppress(RuntimeError):
        return tensor.to_mkldnn()
    return tensor.to_sparse()


# These have the values of the plain one.
SOUND = {
    "negative view": lambda tensor: tensor.neg()._neg_view(),
    "copy on write": copy_on_write,
    "wrapper": Wrapper,
}
UNSOUND = {
    "freed": lambda tensor: resized(tensor, 0),
    "shrunk": lambda tensor: resized(tensor, 0.5),
    "hollow": Hollow,
    "fake": lambda tensor: FakeTensorMode().from_tensor(tensor),
    "meta": lambda tensor: tensor.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "mkldnn": mkldnn,
    "nested": nested,
    "escaped from vmap": escaped_from(torch.vmap),
    "conjugate view": lambda tensor: tensor.to(torch.complex64).conj(),
}
# PyTorch's own ops take these or refuse them, depending on the op.
DOUBTFUL = {
    "functional": torch._to_functional_tensor,
    "escaped from grad": escaped_from(torch.func.grad),
}


def two_tensors(tensor):
    return TwoTensor(tensor, tensor.clone())


def zero_tensor(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype)
