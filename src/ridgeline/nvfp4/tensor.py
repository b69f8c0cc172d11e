"""The name under which `NVFP4Tensor` is pickled, and which `torch.load(weights_only=True)` therefore has to allow."""

from torch import Tensor  # noqa: F401 (`typing.get_type_hints` resolves the class's annotations here)

from ridgeline.ops.nvfp4.tensor import NVFP4Tensor

__all__ = ["NVFP4Tensor"]
