"""GRPO's recipes, TRL's reward functions and real chat templates, against the newest TRL."""

import json
from pathlib import Path

import jax
import numpy as np
import pyarrow
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from rlhf_runs import first_rollout
from talking import divide, talking_config, write_talker
from trl import rewards

from jaxppo import lm
from jaxppo.lm.conversations.calls import Call, make_call_parser
from jaxppo.lm.conversations.observations import ObservationEncoder
from jaxppo.lm.conversations.tools import Toolbox
from jaxppo.lm.data import Tokenizer, chats
from jaxppo.lm.models import TopKTopP
from jaxppo.lm.models.export import checkpoint_tensors
from jaxppo.lm.rewards import RewardLog, Scorer

GRPO = {"algorithm": "grpo", "tools": [divide], "max_turns": 3, "kl_coef": 0.1}


@pytest.fixture(scope="module")
def rollout(tmp_path_factory):
    """Conversations with tools, and the model that had them, as transformers opens it."""
    folder = tmp_path_factory.mktemp("talker")
    config = talking_config(write_talker(folder / "start"), **GRPO, drop_unfinished=True)
    task, variables, rows, _ = first_rollout(config, disturb=0.05)
    state = task.init(jax.random.key(0))
    agent = task.agent(state.replace(learner=state.learner.replace(params=variables.params)))
    return config, variables, jax.device_get(rows), agent.save_pretrained(folder / "moved")


def test_log_probs_across_turns_equal_pytorchs(rollout):
    *_, rows, folder = rollout
    model, context = transformers.AutoModelForCausalLM.from_pretrained(folder), rows.context
    for row in np.flatnonzero(rows.mask.any(axis=1)):
        exists = context["completion_mask"][row]
        ids = [*context["tokens"][row][context["mask"][row]], *rows.action[row][exists]]
        ids = torch.tensor(ids).long()
        every = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        theirs = every.detach().numpy()[-exists.sum() :, 0][rows.mask[row][exists]]
        np.testing.assert_allclose(rows.log_prob[row][rows.mask[row]], theirs, atol=2e-5)
    assert (context["completion_mask"] & ~rows.mask)[rows.mask.any(axis=1)].any()


def trainer_of(folder, reward, **fields):
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    sizes = {"per_device_train_batch_size": 8, "num_generations": 4}
    trainer = trl.GRPOTrainer(
        model=str(folder),
        reward_funcs=reward,
        args=trl.GRPOConfig("out", **plain | sizes | fields),
        train_dataset=Dataset(pyarrow.table({"prompt": ["a", "b"]}), fingerprint="rows"),
    )
    trainer.current_gradient_accumulation_steps = 1
    return trainer


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"average": "constant"}, {"loss_type": "dr_grpo"}),
        (
            {"ratio": "sequence", "average": "completion", "clip": 0.1},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1},
        ),
    ],
)
def test_loss_and_gradient_equal_trls(rollout, ours, theirs):
    config, variables, rows, folder = rollout
    assert 0 < rows.context["trained"].sum() < 8
    noise = np.random.default_rng(0).normal(0, 0.3, rows.mask.shape).astype("f")
    with config.replace(**ours).build() as task:
        batch = task.learner.prepare(rows.replace(log_prob=rows.log_prob + noise))
        gradient, metrics = jax.jit(task.learner.gradient)(variables, batch)
    assert 0 < metrics["policy/clip_fraction"] < 1

    kl = {"beta": 0.1, "use_bias_correction_kl": False}
    trainer = trainer_of(
        folder, rewards.think_format_reward, max_completion_length=96, **kl, **theirs
    )
    inputs = {
        "prompt_ids": rows.context["tokens"].astype(int),
        "prompt_mask": rows.context["mask"].astype(int),
        "completion_ids": rows.action.astype(int),
        "completion_mask": rows.context["completion_mask"].astype(int),
        "tool_mask": rows.mask.astype(int),
        "advantages": batch.advantage[:, 0],
        "old_per_token_logps": batch.log_prob,
        "ref_per_token_logps": rows.extras["reference_log_prob"],
        "num_items_in_batch": rows.mask.sum(),
    }
    loss = trainer._compute_loss(
        trainer.model, {n: torch.tensor(np.array(x)) for n, x in inputs.items()}
    )
    loss.backward()
    assert metrics["loss/total"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-6)
    tensors = checkpoint_tensors(task.policy.model, gradient["actor"])
    for name, parameter in trainer.model.named_parameters():
        np.testing.assert_allclose(
            tensors[name], parameter.grad, rtol=2e-3, atol=2e-5, err_msg=name
        )


@pytest.mark.parametrize(
    ("scaling", "advantage"), [("group", lm.grpo_advantage), ("none", lm.dr_grpo_advantage)]
)
def test_advantages_equal_trls_with_unscored_and_unfinished_rows(rollout, scaling, advantage):
    *_, rows, folder = rollout
    scores = [1.0, None, 0.0, 3.0, 2.0, 2.5, None, None]
    trainer = trainer_of(folder, lambda **_: scores, scale_rewards=scaling, max_completion_length=2)
    trainer.model.train()
    theirs = trainer._generate_and_score_completions([{"prompt": x} for x in "aaaabbbb"])[
        "advantages"
    ]
    returns = np.array(scores, "f")
    scored = ~np.isnan(returns)
    mask = (scored & (np.arange(8) != 3))[:, None]
    context = rows.context | {"return": np.nan_to_num(returns), "scored": scored}
    own = rows.replace(reward=returns[:, None], mask=mask, context=context)
    own = own.replace(extras={"group": rows.extras["group"][:, :1]})
    np.testing.assert_allclose(advantage(own)[0][:, 0], theirs.numpy() * mask[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        rewards.accuracy_reward,
        rewards.reasoning_accuracy_reward,
        rewards.think_format_reward,
        rewards.get_cosine_scaled_reward(max_len=8),
        rewards.get_repetition_penalty_reward(2),
        rewards.get_soft_overlong_punishment(6, 3),
    ],
)
def test_trls_own_rewards_run_unchanged(function):
    texts = [r"<think>so</think> \boxed{\frac{1}{2}}", r"\boxed{3}", "<think>a</think> no"]
    ids, solution = [[1, 2, 1, 2, 1], [3], [4] * 7], ["$0.5$", "$4$", ""]
    notes, prompts = RewardLog(3), [[{"role": "user", "content": "?"}]] * 3
    optional = {"completion_ids": ids, "trainer_state": None}
    optional |= {"log_metric": notes.log_metric, "log_extra": notes.log_extra}
    ours = Scorer(lm.from_trl(function), ["solution"])(
        prompts, texts, {"solution": solution}, optional
    )
    messages = [[{"role": "assistant", "content": text}] for text in texts]
    theirs = function(completions=messages, completion_ids=ids, solution=solution)
    np.testing.assert_array_equal(ours.total, np.array(theirs, "f"))
    assert len(set(theirs)) > 1


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_instruct_2507", "llama3_1", "llama3_2"]
)
def test_a_real_template_reads_back_its_call_and_frames_the_answer(rollout, name):
    template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    tokenizer = Tokenizer(rollout[-1], chat_template="{% set bos_token = '' %}" + template)
    schemas = list(Toolbox.of([divide], 1).schemas.values())
    form, call = make_call_parser(tokenizer, schemas), Call("divide", {"a": 6, "b": 3})
    chat = chats.Chat([{"role": "user", "content": "six by three"}], {"tools": schemas})
    said = {"role": "assistant", "tool_calls": [call.as_tool_call(0)]}
    answer = {"role": "tool", "name": "divide", "tool_call_id": "call00000", "content": "2"}
    whole, gaps = (
        tokenizer.render(chats.Chat([*chat, said, answer], chat.arguments)),
        ObservationEncoder(tokenizer),
    )
    gap = gaps._rendered(chat, said, 0, [answer])
    assert whole.endswith(gap)
    reply = whole.removesuffix(gap)[len(tokenizer.render(chat)) :]
    assert form.read(reply)[1] == [call], json.dumps(reply)


def test_a_cut_keeps_what_transformers_does():
    logits = torch.randn(16, 500, generator=torch.Generator().manual_seed(0)) * 3
    theirs = transformers.TopPLogitsWarper(0.8)(
        None, transformers.TopKLogitsWarper(40)(None, logits)
    )
    weights = (logits - logits.max(1, keepdim=True).values).exp().numpy()
    np.testing.assert_array_equal(TopKTopP(40, 0.8)(weights), theirs.isfinite())
