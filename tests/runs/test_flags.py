import re
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import get_type_hints

import pytest
import torchvision
from helpers import SAMPLES, parse, words

import bc_factored as bc
import branching_factored as branching
import heuristic_baseline as baselines
import iql_factored as iql
import ppo_lstm_factored as ppo
import ppo_lstm_factored_ddp as ddp
from esper_core import UserError
from esper_harness.runs.run_folder import read_record
from esper_harness.tasks.settings import flag, flatten, unflatten

MAY_BE_ZERO = {
    *("rent", "seed", "num_workers", "host_max_grad_norm", "eval_episodes", "eval_seed", "warmup_updates", "gamma"),
    *("gae_lambda", "ent_coef", "ent_head_weights", "ent_target", "vf_coef", "tune_episodes", "explore", "beta"),
    *("alert_warmup", "alert_entropy", "alert_value_spread", "alert_lstm_saturation", "alert_episodes"),
    *("alert_detail_updates", "rollback_penalty", "stage_weight", "action_cost", "holding_penalty"),
    *("hacking_penalty", "fossil_bonus", "terminal_weight", "first_epoch", "plateau_epochs", "min_epochs_left"),
    *("max_seeds", "max_rent", "max_failure_penalty", "scale_limit", "offset_limit", "cull_loss_points"),
    *("compute_rent", "training_epochs", "min_gradient_ratio", "min_cull_age", "stage_limit_epochs", "embargo_epochs"),
    *("margin", "cull_margin", "eval_every", "variety_coef"),
}


def numeric_flags(args):
    for name, hint in get_type_hints(type(args)).items():
        if name.endswith("_flags"):
            continue
        if is_dataclass(getattr(args, name)):
            yield from numeric_flags(getattr(args, name))
        elif {int, float} & {hint, *getattr(hint, "__args__", ())}:
            yield name, isinstance(getattr(args, name), tuple)


@pytest.mark.parametrize("script", [ppo, ddp, baselines, bc, iql, branching])
def test_every_numeric_flag_refuses_negative_non_finite_and_senseless_zero_values(script):
    found = dict(numeric_flags(script.Args()))
    for name in ("min_contribution_points", "ent_head_weights", "obs_momentum", "max_skipped_updates"):
        found.pop(name, None)  # the first may have any sign, and the others have no flag
    if script in (ppo, ddp):
        del found["lstm_layers"]
    assert len(found) > 25
    for name, is_tuple in found.items():
        for value in (-1, float("nan"), float("inf"), *([] if name in MAY_BE_ZERO else [0])):
            with pytest.raises(UserError, match=f"({flag(name)}|{name}) must be"):
                unflatten(script.Args(env_id="shapes"), {name: [1, 1, 1, value] if is_tuple else value}).check()


@pytest.mark.parametrize(
    ("script", "flags", "named"),
    [
        (ppo, "--env-id mnist", "'mnist'"),
        (ppo, "--env-id text", "--data"),
        (ppo, "--env-id fashion-mnist --data nowhere", "nowhere"),
        (ppo, "--learning-rate nan", "--learning-rate"),
        (ppo, "--num-steps 6", "--num-steps"),
        (ppo, "--group-size 3", "--group-size"),
        (ppo, "--no-critic --group-size 1", "--no-critic needs"),
        (ppo, "--num-minibatches 8", "--num-minibatches"),
        (ppo, "--total-timesteps 3", "--total-timesteps"),
        (ppo, "--gamma 1.5", "--gamma"),
        (ppo, "sparse_scale=0", "sparse_scale"),
        (ppo, "--ent-target 0.5 --ent-coef 0", "--ent-target"),
        (ppo, "--resume auto", "--run-dir"),
        (ppo, "--resume nowhere", "nowhere"),
        (ppo, "--eval-only shapes.ckpt", "no checkpoint at shapes.ckpt"),
        (ppo, "--eval-only shapes --eval-episodes 0", "--eval-episodes"),
        (ppo, "--init-from shapes --hidden-size 8", "--hidden-size"),
        (ppo, "--host-batch-size 999999", "--host-batch-size"),
        (ppo, "--host-image-size 2", "--host-image-size"),
        (ppo, "--host-kinds sleepy", "'sleepy'"),
        (ppo, "--host nowhere.py:build", "nowhere.py"),
        (ppo, "--export . ", "--export"),
        (ppo, "--export x.pt2 --eval-episodes 0", "--export"),
        (ppo, "--compile --compile-backend fast", "--compile-backend"),
        (ppo, "--max-data-gb 0.0001", "--max-data-gb"),
        (baselines, "--policy random --tune-episodes 100", "--tune-episodes"),
        (baselines, "--policy schedule --plan 0:block9:cnn.norm:linear", "block9"),
        (baselines, "--policy schedule --plan-from nowhere", "nowhere"),
        (baselines, "--params-from nowhere", "nowhere"),
        (baselines, "--for-blind glasses", "--for-blind"),
        (bc, "", "--recording"),
        (iql, "--recording nowhere.gz", "nowhere.gz"),
        (branching, "--exploration 0", "--exploration"),
        (branching, "--branches 3", "multiple of --branches"),
        (bc, ["--held-out 1 --recording", SAMPLES / "v1/recording.jsonl.gz"], "--held-out"),
    ],
)
def test_a_mistake_is_named_before_any_run_folder_exists(refused, script, flags, named):
    assert named in refused(script, *([flags] if isinstance(flags, str) else flags))
    assert not Path("runs").exists()


def test_a_failed_download_says_how_to_get_the_data(refused, monkeypatch):
    def offline(*arguments, **options):
        raise RuntimeError("Error downloading train-images-idx3-ubyte.gz")

    monkeypatch.setattr(torchvision.datasets, "FashionMNIST", offline)
    assert "pass --data with the folder that holds the four IDX files" in refused(ppo, "--env-id fashion-mnist")


@dataclass(slots=True)
class Shifted(ppo.Args):
    shift: float = 0.0
    """a flag of the user's own"""


def test_a_users_own_numeric_flag_may_be_negative():
    args = parse(Shifted, ["--shift", "-2"])
    args.check()
    assert args.shift == -2


@pytest.mark.parametrize("kind", [ppo.Args, ddp.Args, baselines.Args, bc.Args, iql.Args, branching.Args, Shifted])
def test_help_opens_with_the_problem_and_explains_every_flag(capsys, kind):
    with pytest.raises(SystemExit, match="0"):
        parse(kind, ["--help"])
    page = capsys.readouterr().out
    flags = re.findall(r"(?m)^. (--[a-z][a-z-]+)", page)
    assert flags[:3] == ["--env-id", "--data", "--host"] and "--alert-kl" not in flags
    text = " ".join(re.sub("[|│]", " ", page).split())
    assert "Adam's learning rate" in text or kind is baselines.Args
    assert text.count("(default:") == len(flags) == len(set(flags)) <= 70


@pytest.mark.parametrize("env_id", ["stream", "shapes", "zoo"])
def test_what_args_says_is_what_runs_but_for_a_few_fields_that_leave_it_open(env_id):
    args = parse(ppo.Args, ["--env-id", env_id])
    args.check()
    changed = {name for name, value in flatten(ppo.Args()).items() if flatten(args)[name] != value}
    assert changed == {"env_id", "num_envs", "total_timesteps", "group_size", "init_from"}
    assert args.init_from == ("zoo-clone" if env_id == "zoo" else None)


def test_a_resumed_run_keeps_its_own_settings():
    saved = read_record(SAMPLES / "v1/run")["args"]
    resumed = flatten(parse(ppo.Args, words("--resume", SAMPLES / "v1/run")))
    assert all(resumed[name] == saved[name] for name in ("learning_rate", "num_envs", "total_timesteps", "clip_coef"))
