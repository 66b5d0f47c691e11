"""Choosing the device, the number format and whether code is compiled."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from deixis.model.config import Precision
from deixis.model.errors import DeixisError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise DeixisError(f"{name!r} is not a device; try cpu, cuda or cuda:1") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise DeixisError("this machine has no CUDA device")
    return device


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bf16 only where the hardware has it: emulated, it is many times slower than fp32."""
    if precision not in ("auto", "bf16", "fp32"):
        raise DeixisError(f"precision is auto, bf16 or fp32, not {precision!r}")
    if precision != "auto":
        reduced = precision == "bf16"
    elif device.type == "cuda":
        reduced = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        reduced = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if reduced else torch.float32


def repays_compiling(device: torch.device) -> bool:
    """Whether it is a GPU from Ampere on, which the generated kernels and FlexAttention are made for."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its tensor arguments have tokens first. That axis alone may vary, since fixed ones make much faster kernels."""
    kernel = torch.compile(function)

    def for_any_length(*arguments: Any) -> Any:
        for tensor in filter(torch.is_tensor, arguments):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return kernel(*arguments)

    return for_any_length


def cast_weights(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Cast parameters alone. Buffers such as rotary frequencies need their precision."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)


def like_weights(tensor: torch.Tensor, module: torch.nn.Module) -> torch.Tensor:
    """`tensor` in the number format of `module`."""
    return tensor.to(next(module.parameters()).dtype)
