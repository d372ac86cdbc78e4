"""A Net as a `torch.nn.Module`. Nothing else in the package imports PyTorch."""

from ._module import Module

__all__ = ["Module"]
