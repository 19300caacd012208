"""Score a finished episode on held-out data, and train its twin and its controls. This runs in the workers."""

import inspect
import io
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import esper_core as core
from esper_core import BLENDS, WAIT, Action, Op
from esper_harness.env import Environment, World
from esper_harness.files import cache_folder, digest, write_atomic
from esper_harness.hosts import host_file

__all__: list[str] = []

TRAINING_FLOPS_FACTOR = 3  # a backward pass costs two forward passes


def count_flops(module: nn.Module, x: Tensor) -> float:
    """Forward FLOPs for one sample, in convolutions and matrix products. It freezes `module`."""
    with torch.no_grad(), core.evaluating(module), core.random_stream(0, x.device), sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as counter:
            module.requires_grad_(False)(x)  # the counter fails on a view of a weight that wants a gradient
        return counter.get_total_flops() / len(x)


class Scorer:
    def __init__(self, world: World) -> None:
        self.world, self.config = world, world.config
        self.flops: dict[Any, float] = {}

    @torch.no_grad()
    def accuracy(self, env: Environment, split: str) -> dict[str, float]:
        """Always in float32, so that an exported model gives the same figure."""
        world, classes = self.world, self.world.data.classes
        labels, hits, losses = [], [], []
        with env.on_device(), core.evaluating(env.grower.model), core.random_stream(0, world.device):
            for x, y in world.batches(split, torch.arange(world.data.count(split)), world.eval_batch_size):
                logits = env.host(x)
                labels.append(y.flatten())
                hits.append((logits.argmax(-1) == y).flatten())
                losses.append(core.cross_entropy(logits, y).double() * y.numel())
            label, hit, loss = torch.cat(labels).cpu(), torch.cat(hits).cpu().double(), float(sum(losses))
        result = {"accuracy": 100 * hit.mean().item(), "loss": loss / len(hit)}
        if not world.data.context:
            shares = label.bincount(hit, len(classes)) / label.bincount(minlength=len(classes))
            result |= {f"accuracy_{name}": 100 * share for name, share in zip(classes, shares.tolist(), strict=True)}
        return result

    def host_flops(self, env: Environment) -> float:
        key = repr(env.host)
        if key not in self.flops:
            self.flops[key] = count_flops(self.world.build_host(env.task), self.world.example()[0])
        return self.flops[key]

    def seed_flops(self, site: core.Site, blueprint: str) -> float:
        key = blueprint, site.shape
        if key not in self.flops:
            with core.random_stream(0):
                seed = self.config.blueprints[blueprint].build(site.place.width)
            self.flops[key] = count_flops(seed, torch.zeros(2, *site.shape))
        return self.flops[key]

    def finish(self, env: Environment, split: str, controls: bool, keep_model: bool) -> dict[str, Any]:
        """Everything that `eval.csv` says about this episode. It removes the unproven seeds on the way."""
        model, config, host_flops = env.grower.model, self.config, self.host_flops(env)
        result: dict[str, Any] = self.accuracy(env, split)
        seed_flops = sum(
            self.seed_flops(model.slots[i].site, name) for seeds in env.seeds_by_epoch for i, name in seeds
        )
        per_flop = TRAINING_FLOPS_FACTOR * config.batches * config.batch_size
        final = [(i, s.state) for i, s in enumerate(model.slots) if s.state.blueprint]
        result |= {
            "host_params": model.host_params,
            "final_params": model.params,
            "rent": env.grower.state.rent_points,
            "train_flops": per_flop * (config.epochs * host_flops + seed_flops),
            "twin_train_flops": per_flop * config.epochs * host_flops,
            "inference_flops": host_flops
            + sum(self.seed_flops(model.slots[i].site, s.blueprint) for i, s in final if s.alpha > 0 and s.blueprint),
        }
        if keep_model:
            buffer = io.BytesIO()
            with env.on_device():
                torch.save(model.state_dict(), buffer)
            result["model"] = buffer.getvalue()
        unproven = [slot for slot in model.slots if slot.state.stage in core.LIVE]
        for slot in unproven:
            slot.cull("unproven")
        proven = self.accuracy(env, split)["accuracy"] if unproven else result["accuracy"]
        result["proven_net"] = proven - core.rent(config.rent, model.params, model.host_params)
        if controls:
            result |= self.controls(env.task, final, result, split)
        return result

    def train_alone(self, env: Environment, split: str) -> dict[str, Any]:
        curve = [env.grower.state.val_accuracy] + [env.step(WAIT).val_accuracy for _ in range(self.config.epochs)]
        result = self.accuracy(env, split)
        return {"accuracy": result["accuracy"], "loss": result["loss"], "curve": curve}

    def twin_key(self, task: int, split: str) -> str:
        config, host = self.config, self.world.build_host(task)
        classes = {type(module) for module in host.modules() if not type(module).__module__.startswith("torch.")}
        methods = [inspect.unwrap(f) for c in classes for f in vars(c).values() if inspect.isfunction(f)]
        files = {Path(method.__code__.co_filename) for method in methods} | {Path(core.__file__)}
        files |= set(Path(__file__).parent.glob("*.py"))
        if config.host:  # with the helper functions that it may import from its neighbours
            files |= {host_file(config.host), *imported_neighbours(host_file(config.host))}
        code = sorted(file.read_bytes() for file in files if file.is_file())
        tensors = [*host.parameters(), *host.buffers()]
        weights = [t.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data for t in tensors]
        training = config.optimizer, config.lr, config.max_grad_norm, config.batch_size, config.batches, config.epochs
        on_gpu = self.world.device.type == "cuda"  # kernels, and so rounding, follow the hardware
        device = torch.cuda.get_device_name() if on_gpu else torch.backends.cpu.get_cpu_capability()
        setup = config.val_size, config.channels_last, config.machine, device, str(torch.__version__)
        compiled = config.slots if config.machine.compile else ()
        return digest(task, split, self.world.data.fingerprint, repr(host), training, setup, compiled, *code, *weights)

    def twin(self, task: int, split: str) -> dict[str, Any]:
        file = cache_folder() / "twins" / f"{self.twin_key(task, split)}.json"
        if not file.exists():
            env = Environment(self.world)
            env.reset(task)
            write_atomic(file, json.dumps(self.train_alone(env, split)))
        return json.loads(file.read_text())

    def controls(
        self, task: int, seeds: Sequence[tuple[int, core.SlotState]], grown: dict[str, Any], split: str
    ) -> dict[str, float]:
        """Accuracy less rent of three other ways to spend what growth spent."""
        env, config = Environment(self.world), self.config
        env.reset(task)
        with env.on_device():
            for i, seed in seeds:
                blueprint = list(env.grower.blueprints).index(seed.blueprint or "")
                env.grower.build_in(Action(Op.GERMINATE, i, blueprint, BLENDS.index(seed.blend or "")))
        nets = {"scratch_net": self.train_alone(env, split)["accuracy"] - grown["rent"]}
        env.reset(task, steps=round(config.epochs * config.batches * grown["train_flops"] / grown["twin_train_flops"]))
        nets["longer_net"] = self.train_alone(env, split)["accuracy"]
        if not config.host:  # there is no general way to widen a user's model
            env.reset(task, widths=self.widths_for(task, grown["final_params"]))
            rent = core.rent(config.rent, env.grower.model.params, grown["host_params"])
            nets["wider_net"] = self.train_alone(env, split)["accuracy"] - rent
        return nets

    def widths_for(self, task: int, params: int) -> tuple[int, ...]:
        """The host's widths, scaled together to come closest to this many parameters."""
        sizes: dict[tuple[int, ...], int] = {}
        low, high = 1.0, 8.0
        for factor in (1.0, *[0.0] * 8):
            factor = factor or math.sqrt(low * high)
            widths = tuple(round(width * factor) for width in self.config.widths)
            sizes[widths] = sizes.get(widths) or core.count_params(self.world.build_host(task, widths))
            low, high = (factor, high) if sizes[widths] <= params else (low, factor)
        return min(sizes, key=lambda widths: abs(sizes[widths] - params))


def imported_neighbours(file: Path) -> list[Path]:
    loaded = [Path(name) for m in list(sys.modules.values()) if (name := getattr(m, "__dict__", {}).get("__file__"))]
    return [path for path in loaded if path.is_relative_to(file.parent) and "site-packages" not in path.parts]
