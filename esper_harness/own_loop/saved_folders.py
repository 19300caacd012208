"""The folders of `save_pretrained`. `from_pretrained` knows nothing of seeds, so it must not take a grown model's."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import safetensors
from torch import nn

import esper_core as core
from esper_core import UserError
from esper_harness.base.files import write_atomic
from esper_harness.growth.host_calls import slots_of
from esper_harness.own_loop.seeds_file import split_seeds, write_seeds

ADAPTER_SEEDS = "adapter_seeds.safetensors"
RENAMED_WEIGHTS = "grown.safetensors"
WEIGHTS_SETTING = "transformers_weights"  # the name of the weights' file. `from_pretrained` prints one that is no such
NOT_A_FILE = "This model has seeds. Load it with esper_harness.load_grown(folder, model)"


def is_of_class(model: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(model).__mro__)


def guard_saving(host: nn.Module) -> None:
    for module in host.modules():
        if hasattr(type(module), "save_pretrained") and slots_of(module):
            vars(module).setdefault("save_pretrained", functools.partial(save_with_seeds, module))


def stop_guarding(host: nn.Module) -> None:
    for module in host.modules():
        if getattr(vars(module).get("save_pretrained"), "func", None) is save_with_seeds:
            del vars(module)["save_pretrained"]


def save_with_seeds(model: Any, save_directory: str | Path, *args: Any, **options: Any) -> Any:
    """In place of a grown model's `save_pretrained`."""
    folder = Path(save_directory)
    seeds, own = split_seeds(options.get("state_dict") or model.state_dict())
    is_adapter = is_of_class(model, "PeftModel") or getattr(model, "_hf_peft_config_loaded", False)
    if seeds and options.get("push_to_hub"):
        raise UserError("save_pretrained(push_to_hub=True) would upload a folder without its seeds: call push_to_hub()")
    if is_adapter:  # peft would take the seeds that lie in an adapter's layers for a part of it
        options["state_dict"] = own
    result = type(model).save_pretrained(model, save_directory, *args, **options)
    if not options.get("is_main_process", True):
        return result
    if is_adapter and seeds:
        adapters = set(model.peft_config)
        write_seeds(model, folder / ADAPTER_SEEDS, lambda name: not adapters.isdisjoint(name.split(".")))
    elif is_adapter:
        (folder / ADAPTER_SEEDS).unlink(missing_ok=True)
    elif seeds and is_of_class(model, "PreTrainedModel"):
        config = json.loads((folder / "config.json").read_bytes())
        write_atomic(folder / "config.json", json.dumps(config | {WEIGHTS_SETTING: NOT_A_FILE}, indent=2))
    elif seeds:
        written = max(folder.glob("*.safetensors"), key=lambda file: file.stat().st_mtime, default=None)
        if written and has_seeds(written):
            written.replace(folder / RENAMED_WEIGHTS)
    return result


def has_seeds(file: Path) -> bool:
    with safetensors.safe_open(file, "pt") as content:
        return any(name.endswith(core.RECORD) for name in content.keys())  # noqa: SIM118


def files_in(folder: Path) -> list[Path]:
    """Those of the one model that was saved there. An index may have outlived its shards."""
    saved = {name: [folder / name] for name in ("model.safetensors", RENAMED_WEIGHTS, ADAPTER_SEEDS)}
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        shards = re.findall(r'"([^"/\\]+\.safetensors)"', index.read_text())
        saved[index.name] = [folder / name for name in sorted(set(shards))]
    saved = {name: files for name, files in saved.items() if files and all(map(Path.is_file, files))}
    if len(saved) > 1:
        raise UserError(f"{folder} holds several models, in {' and '.join(saved)}: remove the older")
    return next(iter(saved.values()), [])


def under_own_names(host: Any, folder: Path) -> dict[str, Any]:
    """The host's own weights, which transformers may have saved under other names."""
    config = type(host.config).from_pretrained(folder)
    setattr(config, WEIGHTS_SETTING, None)
    return type(host).from_pretrained(folder, config=config).state_dict()
