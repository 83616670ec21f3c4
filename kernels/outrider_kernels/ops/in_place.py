"""Overwrites packed weights where they lie, so that captured graphs read the new values."""

from torch import Tensor

from outrider_kernels.cpu.packing import Packed
from outrider_kernels.ops.cpu import PackedExperts
from outrider_kernels.quantized import EncodedWeight


def tensors_of(packed: object) -> list[Tensor]:
    """The tensors that hold its values, and not those that hold addresses for a kernel.

    `packed` is a tensor, what `Ops.pack` or `Ops.pack_experts` gave, or a tuple or list of such.
    """
    match packed:
        case Tensor():
            return [packed]
        case EncodedWeight():
            return list(packed.tensors.values())
        case Packed():
            return tensors_of(packed.keep_alive or packed.blocks)
        case PackedExperts():
            return tensors_of(packed.each)
        case tuple() | list():
            return [tensor for part in packed for tensor in tensors_of(part)]
    return []


def copy_into(target: object, source: object) -> bool:
    """False, with nothing copied, if the two differ in layout."""
    if _layout(target) != _layout(source):
        return False
    for old, new in zip(tensors_of(target), tensors_of(source), strict=True):
        old.copy_(new)
    return True


def _layout(packed: object) -> object:
    match packed:
        case Packed() if packed.keep_alive:  # its first field is the type of its codes
            return int(packed.blocks[0]), _layout(packed.keep_alive)
        case EncodedWeight():
            return {name: _layout(field) for name, field in vars(packed).items()}
        case Tensor():
            return packed.shape, packed.dtype
        case tuple() | list():
            return [_layout(part) for part in packed]
    return packed
