"""A dispatch mode for tests of peak tensor size."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class MaxTensorSizeRecorder(TorchDispatchMode):
    """Records the element count of the largest tensor that any operation returns."""

    max_element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.max_element_count = max(self.max_element_count, result.numel())
        return result
