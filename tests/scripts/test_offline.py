from pathlib import Path

import pytest
import torch
from helpers import curve, rows, run, same, weights

import bc_factored as bc
import heuristic_baseline as baselines
import iql_factored as iql
import ppo_lstm_factored as ppo
from esper_core import RewardConfig, make_reward
from esper_harness.episodes.vector import flat_obs, flat_spec
from esper_harness.growth.observe_blended import observe
from esper_harness.runs.recording import Transitions, load_transitions, read_recording
from esper_harness.runs.run import Run

PLAN = "0:block2:cnn.depthwise:gated 2:block1:cnn.norm:sigmoid"
SMALL = "--recording teacher.gz --hidden-size 16 --batch-episodes 4 --learning-rate 0.02"


def teach(*flags):
    run(
        baselines, "--policy schedule --plan", PLAN, "--record teacher.gz --record-episodes 8 --run-dir teacher", *flags
    )


def test_a_clone_acts_as_its_teacher_and_ppo_can_start_from_it():
    healthy = "--host-kinds healthy"  # too few episodes to generalise over the whole family
    teach(healthy, "--record-episodes 60")
    run(bc, SMALL, healthy, "--total-timesteps 9600 --batch-episodes 16 --run-dir clone")
    assert rows("clone") == rows("teacher")
    assert curve("clone", "agreement/germinate")[-1] == curve("clone", "agreement/wait")[-1] == 1
    matrix = rows("clone", "confusion.csv")
    assert [(row["wait"], row["germinate"]) for row in matrix[:2]] == [("12", "0"), ("0", "12")]
    run(ppo, healthy, "--init-from clone --learning-rate 1e-9 --run-dir tuned")
    assert [row["plan"] for row in rows("tuned")] == [PLAN] * 2


def test_a_recording_holds_training_tasks_and_is_paid_by_any_reward_later(refused):
    teach("--explore 0.5")
    episodes = read_recording(Path("teacher.gz"))
    assert {episode.task % 10 for episode in episodes} == {0}
    assert len({tuple(episode.actions) for episode in episodes}) > 4
    assert all(a in s.legal for e in episodes for s, a in zip(e.states, e.actions, strict=False))
    gains = [(e.validation_score - e.states[0].val_accuracy) / 10 for e in episodes]
    for mode in ("score", "sparse"):
        paid = load_transitions([Path("teacher.gz")], observe, make_reward(RewardConfig(mode), 1.0)).rewards
        assert paid.sum(0).tolist() == pytest.approx(gains, abs=1e-5)
        assert paid[:-1].any() == (mode == "score")
    assert "exists already" in refused(ppo, "--record teacher.gz --run-dir new --resume auto")


def test_a_resumed_run_rewrites_its_own_recording_and_no_other_file(refused, monkeypatch):
    teach()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("precious.gz").write_text("keep")
    assert "exists already" in refused(baselines, "--resume ../teacher --record precious.gz", tiny=False)
    run(baselines, "--resume ../teacher --record-episodes 3", tiny=False)
    assert len(read_recording(Path("../teacher.gz"))) == 3
    assert [file.read_text() for file in Path().iterdir()] == ["keep"]


def test_recording_does_not_change_a_sampled_evaluation():
    run(ppo, "--eval-sampled --run-dir plain")
    run(ppo, "--eval-sampled --run-dir recorded --record ppo.gz --record-episodes 2")
    assert rows("recorded") == rows("plain")


@pytest.mark.parametrize("script", [bc, iql])
def test_a_recording_of_another_environment_is_refused(script, refused):
    teach()
    for flags, recorded in (
        ("--env-id cifar10", "--env-id shapes"),
        ("--epochs 5", "--epochs 4"),
        ("--rent 3", "--rent 2"),
    ):
        assert f"teacher.gz was made with {recorded}" in refused(script, SMALL, flags)
    assert not Path("runs").exists()


@pytest.mark.parametrize("script", [bc, iql])
def test_an_offline_learner_resumes_to_the_same_weights(script, monkeypatch, refused):
    teach("--explore 0.5")
    flags, real = f"{SMALL} --total-timesteps 800 --run-dir", Run.save
    run(script, flags, "whole")

    def interrupt(self, content):
        real(self, content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", interrupt)
        refused(script, flags, "cut", status=130)
    assert "--recording can not change" in refused(script, "--resume cut --recording teacher.gz teacher.gz", tiny=False)
    run(script, "--resume cut", tiny=False)
    assert same(weights("cut"), weights("whole")) and rows("cut") == rows("whole")
    run(baselines, "--resume teacher --record-episodes 6", tiny=False)
    assert "teacher.gz is not what it was" in refused(script, "--resume cut", tiny=False)


def test_iql_recovers_the_optimal_policy_of_a_tabular_problem_from_random_play():
    # From state 0, action 0 leads to a sure 0.4. Action 1 leads to a choice that pays 0 on average, and 1 at best.
    following, pay = torch.tensor([1, 2]), torch.tensor([[0.0, 0.0], [0.4, 0.1], [-1.0, 1.0]])
    taken = torch.randint(2, (2, 256))
    states = torch.stack([torch.zeros(256).long(), following[taken[0]]])

    def encode(states):
        return flat_obs(torch.eye(3)[states.flatten()], 2).apply(lambda x: x.unflatten(0, states.shape))

    actions = torch.nn.functional.pad(taken[..., None], (0, 3))
    data = Transitions(flat_spec(3, 2), encode(states), actions, pay[states, taken], torch.arange(256))
    for expectile, first_action in ((0.9, 1), (0.5, 0)):  # at 0.5 it only evaluates the random player
        args = iql.Args(total_timesteps=12_800, hidden_size=16, learning_rate=0.01, expectile=expectile, tau=0.2)
        with Run(args, iql.__file__) as logs:
            agent = iql.train(args, data, logs).cpu()
        obs = agent.normalizer(encode(torch.tensor([[0, 0], [1, 2]])))
        chosen = agent(obs, agent.initial_memory(2), torch.zeros(2, 2).bool()).actions[..., 0]
        assert chosen.tolist() == [[first_action] * 2, [0, 1]]
