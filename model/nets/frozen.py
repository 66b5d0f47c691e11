"""Linear layers that will not train again, laid out for speed."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FrozenLinear(nn.Module):
    """Several layers that read one input, as one product. It stays on its device, and has no backward pass."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.widths = [layer.out_features for layer in layers]
        weights = [layer.weight.detach() for layer in layers]
        self.weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
        if _can_pack(self.weight):
            # Otherwise oneDNN rearranges the weights in every call, which for few tokens is most of the work.
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")
        return F.linear(inputs, self.weight, self.bias)

    def each(self, inputs: Tensor) -> Sequence[Tensor]:
        """The output of each of its layers."""
        return self(inputs).split(self.widths, -1)


def freeze_linears(module: nn.Module) -> None:
    for name, layer in list(module.named_modules()):
        if type(layer) is nn.Linear:
            module.set_submodule(name, FrozenLinear([layer]))


def _can_pack(weight: Tensor) -> bool:
    if not weight.is_cpu or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    return weight.dtype == torch.float32 or torch.cpu._is_avx512_bf16_supported()
