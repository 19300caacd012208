"""Every choice of device, precision and compilation."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import torch

from esper_core import UserError

Compiled = TypeVar("Compiled", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Machine:
    """Device, precision and compilation."""

    cuda: bool = True
    """use the GPU if there is one"""
    torch_deterministic: bool = True
    """ask cuDNN for deterministic kernels (the CPU is always deterministic)"""
    amp: bool = False
    """mixed precision, for the hosts and the policy"""
    amp_dtype: Literal["bf16", "fp16"] = "bf16"
    """the lower precision of --amp; fp16 adds loss scaling"""
    compile: bool = False
    """torch.compile the policy's update and the hosts' blocks"""
    compile_backend: str = "inductor"
    """the backend of --compile"""
    checkpoint_seeds: bool = False
    """recompute residual seeds' activations in the backward pass, to save memory"""

    @property
    def device(self) -> torch.device:
        if not (self.cuda and torch.cuda.is_available()):
            return torch.device("cpu")
        index = int(os.environ.get("LOCAL_RANK", 0))
        if index >= torch.cuda.device_count():
            raise UserError(f"local rank {index} has no GPU of its own; start fewer ranks, or pass --no-cuda")
        return torch.device("cuda", index)

    def check(self) -> None:
        if self.compile and self.compile_backend not in torch.compiler.list_backends(exclude_tags=()):
            raise UserError(f"--compile-backend: torch has no backend {self.compile_backend!r}")
        on_gpu = self.device.type == "cuda"
        if self.amp and self.amp_dtype == "bf16" and on_gpu and not torch.cuda.is_bf16_supported(False):
            raise UserError("--amp: this GPU has no bf16; add --amp-dtype fp16")

    def claim_process(self) -> None:
        """One thread, so that results do not depend on the number of cores; more cores run more processes."""
        torch.set_num_threads(1)
        torch.backends.cudnn.deterministic = self.torch_deterministic
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if platform.libc_ver()[0] == "glibc":
            # By default glibc returns each batch's activations to the kernel, and faults them in again.
            libc = ctypes.CDLL(None)
            trim_threshold = -1
            mmap_threshold = -3
            fast_bins = 1
            libc.mallopt(trim_threshold, 256 << 20)
            libc.mallopt(mmap_threshold, 32 << 20)
            libc.mallopt(fast_bins, 0)  # every large allocation would stop to merge them

    def autocast(self) -> torch.autocast:
        dtype = torch.bfloat16 if self.amp_dtype == "bf16" else torch.float16
        # A weight cached under no_grad would stay cut off from autograd for the rest of the region.
        return torch.autocast(self.device.type, dtype, enabled=self.amp, cache_enabled=False)

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """By default cuDNN rounds the float32 inputs of convolutions and recurrent layers to TF32."""
        cudnn: Any = torch.backends.cudnn
        earlier = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        try:
            yield
        finally:
            cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = earlier

    def scaler(self) -> torch.amp.GradScaler:
        # Episodes are short: finding the scale from the usual 65,536 would skip a good part of one.
        return torch.amp.GradScaler(self.device.type, init_scale=1024.0, enabled=self.amp and self.amp_dtype == "fp16")

    def compiled(self, function: Compiled, policy: bool = True) -> Compiled:
        """The policy must compile as one graph, which a GPU replays as a CUDA graph. A user's host may have breaks."""
        if not self.compile:
            return function
        graphs = policy and self.device.type == "cuda" and self.compile_backend == "inductor"
        mode = "reduce-overhead" if graphs else None
        options: dict[str, Any] = {"backend": self.compile_backend, "mode": mode, "fullgraph": policy}
        return cast(Compiled, torch.compile(function, dynamic=False, **options))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def fetch(tensors: dict[str, torch.Tensor]) -> dict[str, float]:
    """Many scalars for one device sync."""
    return dict(zip(tensors, torch.stack([t.detach().float() for t in tensors.values()]).tolist(), strict=True))
