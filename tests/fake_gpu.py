"""A stand-in for a GPU. Chosen CPU storages count as being on `cuda`, and an operation that mixes the two kinds fails.

It finds tensors on the wrong device. It knows nothing of streams, kernels, CUDA's autocast or NCCL.
"""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
MOVES = (Tensor.to, Tensor.cuda, Tensor.cpu)
MAY_MIX = ("copy_", "__set__", "_has_compatible_shallow_copy_type")


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [x for part in value for x in tensors_in(part)] if isinstance(value, tuple | list) else []


def is_there(x):
    return type(x) in (Tensor, torch.nn.Parameter) and getattr(x.untyped_storage(), "on_fake_gpu", False)


def put_there(value):
    for x in tensors_in(value):
        x.untyped_storage().on_fake_gpu = True
    return value


def is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def move(function, x, *args, **kwargs):
    targets = [part for part in (*args, *kwargs.values()) if isinstance(part, str | torch.device | Tensor)]
    if function is not Tensor.to:
        there = function is Tensor.cuda
    elif targets and targets[0] is not None:
        there = is_there(targets[0]) or is_cuda(targets[0])
    else:
        there = is_there(x)
    moved = x
    if function is Tensor.to:
        args = ["cpu" if is_cuda(part) else part for part in args]
        moved = x.to(*args, **{key: "cpu" if is_cuda(part) else part for key, part in kwargs.items()})
    if moved is x and there != is_there(x):
        moved = x.clone()
    return put_there(moved) if there else moved


def check_one_device(name, tensors):
    """As on a real GPU, a CPU's scalars go with anything, and its indices with any tensor that is there."""
    if name in MAY_MIX or (name in ("__getitem__", "__setitem__") and is_there(tensors[0])):
        return
    if name == "__setitem__":
        tensors = tensors[:-1] or tensors
    if any(map(is_there, tensors)) and any(x.ndim and not is_there(x) for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
    if name in ("numpy", "__array__") and is_there(tensors[0]):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")


class FakeGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__" and isinstance(args[0], Tensor) and is_there(args[0]):
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if function in MOVES:
            return move(function, *args, **kwargs)
        if name == "pin_memory":
            return args[0]
        tensors = tensors_in(args[0] if name == "__deepcopy__" else [args, kwargs])
        if kwargs.get("device") is not None:
            there = is_cuda(kwargs["device"])
            result = function(*args, **kwargs | {"device": "cpu"} if there else kwargs)
            if any(result is x and is_there(x) != there for x in tensors):  # as_tensor
                result = result.clone()
            return put_there(result) if there else result
        check_one_device(name, tensors)
        result = function(*args, **kwargs)
        return put_there(result) if name not in MAY_MIX and any(map(is_there, tensors)) else result


def pretend_to_have_a_gpu(monkeypatch):
    """Answer for CUDA's runtime. Tensors go there only inside the `FakeGpu` that this returns."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "a stand-in",
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "stream": nullcontext(),
        **dict.fromkeys(("init", "set_device", "synchronize", "Stream")),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, answer=answer, **options: answer)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *arguments, **options: None)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    monkeypatch.setattr(torch.cuda, "default_generators", (torch.Generator(),))
    start_group = torch.distributed.init_process_group
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda _, **options: start_group("gloo", **options))
    return FakeGpu()
