"""The file of `save_seeds`: all that a model has beyond its base, and enough of that base to know it again."""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.base.checkpoint import check_version
from esper_harness.base.files import write_atomic
from esper_harness.base.nested import all_tensors
from esper_harness.own_loop.base_weights import NOTE, differing, fingerprint, matches
from esper_harness.own_loop.wrappers import unwrap

SEEDS_VERSION = 4
ABOUT = "esper_base_model"  # JSON: the version, and the shape and fingerprint of each of the base's tensors
CHECKSUM = "esper_sha256"


def common_start(paths: Sequence[Sequence[str]]) -> list[str]:
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in shared]


def split_seeds(state: Mapping[str, Any]) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """Each seed's entries by their prefix, and the host's own."""
    prefixes = tuple(key.removesuffix(core.RECORD) for key in state if key.endswith(core.RECORD))
    seeds = {p: {key.removeprefix(p): state[key] for key in state if key.startswith(p)} for p in prefixes}
    return seeds, {key: value for key, value in state.items() if not key.startswith(prefixes)}


def own_tensors(host: nn.Module) -> tuple[str, dict[str, Tensor]]:
    """The prefix that a wrapper gives all the host's own entries, and those without it. A tied weight counts once."""
    own = split_seeds(host.state_dict(keep_vars=True))[1]
    if any(x.is_quantized for x in all_tensors(own)):
        raise UserError("a file of seeds cannot hold or know quantised weights: save and load it before you quantise")
    names = {x: name for name, x in reversed(own.items()) if isinstance(x, Tensor)}
    prefix = "".join(f"{part}." for part in common_start([name.split(".")[:-1] for name in names.values()]))
    return prefix, {name.removeprefix(prefix): x for x, name in reversed(names.items())}


def as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def checksum(tensors: Mapping[str, Tensor]) -> Tensor:
    hasher = hashlib.sha256()
    for name in sorted(tensors.keys() - {CHECKSUM}):
        x = tensors[name].cpu()
        hasher.update(repr((name, x.dtype, list(x.shape))).encode())
        hasher.update(x.reshape(-1).view(torch.uint8).numpy().data)
    return as_tensor(hasher.digest())


def save_seeds(model: nn.Module, path: str | Path) -> None:
    """Write the model's seeds, the weights that were trained and the buffers that moved, as safetensors.

    `load_grown(path, base_model)` gives the model back.
    """
    write_seeds(unwrap(model).host, Path(path), lambda name: False)


def write_seeds(host: nn.Module, path: Path, is_saved_elsewhere: Callable[[str], bool]) -> None:
    seeds, _ = split_seeds(host.state_dict())
    if not (seeds or any(NOTE in vars(module) for module in host.modules())):
        raise UserError(f"the model has no seeds, and has not been trained with a Grower, so {path} was not written")
    changed = differing(host)
    own = own_tensors(host)[1]
    tensors = {name: x for name, x in own.items() if x in changed and not is_saved_elsewhere(name)}
    if not (seeds or tensors):
        raise UserError(f"the model has no seeds, and no weight that was trained, so {path} was not written")
    base = {name: [list(x.shape), fingerprint(x)] for name, x in own.items() if name not in tensors}
    tensors |= {prefix + name: x for prefix, seed in seeds.items() for name, x in seed.items()}
    if broken := [name for name, x in tensors.items() if x.is_floating_point() and x.isnan().any()]:
        raise UserError(f"{broken[0]} is NaN, so {path} was not written. grower.detach() gives the last good model")
    tensors = {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    tensors[ABOUT] = as_tensor(json.dumps({"format_version": SEEDS_VERSION, "base": base}).encode())
    tensors[CHECKSUM] = checksum(tensors)
    write_atomic(path, safetensors.torch.save(tensors))


def trained_weights(host: nn.Module, state: Mapping[str, Tensor], source: Path) -> dict[str, Tensor]:
    """The host's own entries in such a file, under the host's names. It refuses a damaged file, and another base."""
    if not ({ABOUT, CHECKSUM} <= state.keys() and torch.equal(state[CHECKSUM].cpu(), checksum(state))):
        raise UserError(f"{source} is damaged: its checksum does not match")
    about = json.loads(bytes(state[ABOUT].tolist()))
    check_version(source, about["format_version"], SEEDS_VERSION)
    trained = {name: x for name, x in split_seeds(state)[1].items() if name not in (ABOUT, CHECKSUM)}
    shapes = {name: list(x.shape) for name, x in trained.items()}
    shapes |= {name: shape for name, (shape, _) in about["base"].items()}
    prefix, own = own_tensors(host)
    for name in shapes | own:
        if name not in own or name not in shapes:
            difference = f"only {'this one' if name in own else 'that one'} has {name}"
        elif shapes[name] != list(own[name].shape):
            difference = f"its {name} is {shapes[name]}, and this one's {list(own[name].shape)}"
        elif name not in trained and not matches(own[name], about["base"][name][1]):
            difference = f"its {name} has other values than this one's"
        else:
            continue
        raise UserError(f"{source} grew on another base model: {difference}")
    return {prefix + name: x for name, x in trained.items()}
