"""On the same rollouts, our `GRPOTrainer` makes the update of TRL's, and logs what that logs."""

from pathlib import Path

import pytest
from datasets import Dataset

import intellect_node
from tests.support.beside_trl import replaying, run_script, update_in

TIMES = ("time", "per_second", "flos")
TRUNCATION = ("clipped_ratio", "terminated_length")


def assert_alike(ours, theirs, but=TIMES):
    ours.save_model("ours")
    theirs.save_model("theirs")
    found, expected = (update_in(Path(each), theirs) for each in ("ours", "theirs"))
    assert (found - expected).norm() < 0.005 * expected.norm()
    assert ours.state.global_step == theirs.state.global_step
    for own, other in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        if "eval_reward" in other:  # Each has drawn its own.
            assert own.keys() >= {n for n in other if n.startswith(("eval_reward", "eval_compl"))}
        else:
            wanted = {n: v for n, v in other.items() if not any(each in n for each in but)}
            # TRL's has been given only the rows that were drawn.
            wanted["epoch"] *= len(theirs.train_dataset) / len(ours.train_dataset)
            # Over an update's passes, TRL takes a mean of means, and we one of all their tokens.
            # Where samples are masked, it may count theirs as 0.
            entropy = wanted.pop("entropy", None)
            masks = ours.args.mask_truncated_completions and own.get("completions/clipped_ratio")
            if entropy is not None and not masks:
                assert own["entropy"] == pytest.approx(entropy, rel=0.3)
            assert {n: own.get(n) for n in wanted} == pytest.approx(wanted, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("whole_model_on_math.py", marks=pytest.mark.soak),
        pytest.param("lora_on_conversations.py", marks=pytest.mark.soak),
        pytest.param("tools.py", marks=pytest.mark.slow),
    ],
)
def test_an_example_with_either_import(script, model, tmp_path):
    ours = run_script(script, model, intellect_node.GRPOTrainer, tmp_path)["trainer"]
    theirs = run_script(script, model, replaying(ours.result), tmp_path)["trainer"]
    # Only we count a call that has no room for its result as truncated.
    assert_alike(ours, theirs, TIMES + (TRUNCATION if script == "tools.py" else ()))
    assert script != "tools.py" or any(
        each.get("tools/call_frequency") for each in ours.state.log_history
    )


def varied(completions, **_):
    return [len(each) % 7 for each in completions]


@pytest.mark.soak
@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo", "delta": 1.5, "weight_decay": 0.1},
        {"loss_type": "dapo", "mask_truncated_completions": True, "scale_rewards": "batch"},
        {"loss_type": "dr_grpo", "scale_rewards": False, "use_bias_correction_kl": False},
        {"loss_type": "cispo", "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "temperature": 0.8},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_each_loss(settings, model):
    def trained(trainer_class):
        sizes = {"num_generations": 4, "max_completion_length": 12, "max_steps": 3}
        usual = {"learning_rate": 1e-3, "beta": 0.1, "bf16": False, "logging_steps": 1}
        args = intellect_node.GRPOConfig("out", save_strategy="no", **sizes | usual | settings)
        rows = Dataset.from_list([{"prompt": f" {n} is\n"} for n in range(6)])
        trainer = trainer_class(str(model), varied, args, rows)
        trainer.train()
        return trainer

    ours = trained(intellect_node.GRPOTrainer)
    assert_alike(ours, trained(replaying(ours.result)))
