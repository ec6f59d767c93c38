"""The supervised stages against the newest TRL, and their adapters against PEFT."""

import fused_kernel
import jax
import numpy as np
import peft
import pyarrow
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from stage_runs import CHATS, PAIRS, assistant, disturbed, first_batch, tiny_stage, user
from tiny_models import CHAT_TEMPLATE, load, write_model

import jaxppo
from jaxppo import lm
from jaxppo.lm.data import LossMasker, Tokenizer, for_language_model, load_examples
from jaxppo.lm.models.export import checkpoint_tensors

COMPLETIONS = [{"prompt": x["prompt"], "completion": x["rejected"]} for x in PAIRS]
CHAT_PAIRS = [
    {
        "prompt": [user(x["prompt"])],
        **{side: [assistant(x[side])] for side in ("chosen", "rejected")},
    }
    for x in PAIRS
]
# TRL finds the assistant's tokens by these marks.
MARKED = CHAT_TEMPLATE.replace(
    " {{ message.content }}<|endoftext|>",
    "{% if message.role == 'assistant' %}{% generation %} {{ message.content }}<|endoftext|>"
    "{% endgeneration %}{% else %} {{ message.content }}<|endoftext|>{% endif %}",
)
TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
}


def ipo(chosen, rejected, beta):
    return (
        chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length - 0.5 / beta
    ) ** 2


def opened(folder, stage):
    kind = "SequenceClassification" if stage == "reward" else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)


def with_params(task, params):
    state = task.init(jax.random.key(0))
    return task.agent(state.replace(learner=state.learner.replace(params=params)))


@pytest.mark.parametrize(
    ("stage", "data", "ours", "theirs"),
    [
        ("sft", COMPLETIONS, {}, {}),
        ("sft", [{"text": x["prompt"]} for x in PAIRS], {}, {}),
        ("sft", CHATS, {"chat_template": MARKED}, {"assistant_only_loss": True}),
        ("reward", [x | {"margin": n / 2} for n, x in enumerate(PAIRS)], {}, {}),
        ("reward", CHAT_PAIRS, {}, {}),
        ("dpo", PAIRS, {"beta": 0.3}, {"beta": 0.3}),
        ("dpo", CHAT_PAIRS, {"loss": ipo}, {"loss_type": "ipo"}),
    ],
)
@pytest.mark.parametrize("path", ["cpu", "fused"])
def test_loss_and_gradient_equal_trls(tmp_path, stage, data, ours, theirs, path):
    start = write_model(tmp_path / "start", num_hidden_layers=1)
    config = tiny_stage(stage, start, data=data, batch_size=6, dtype="float32", **ours)
    with fused_kernel.on(path), config.build() as task:
        variables, rows = first_batch(task)
        gradient, metrics = jax.jit(task.learner.gradient)(variables, rows)
        moved = with_params(task, variables.params).save_pretrained("moved")

    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = TRAINERS[stage][0](
        model=opened(moved, stage),
        args=TRAINERS[stage][1]("out", per_device_train_batch_size=6, **plain, **theirs),
        # With pyarrow 27, datasets 5.2 fails to hash an in-memory table.
        train_dataset=Dataset(pyarrow.Table.from_pylist(data), fingerprint=tmp_path.name),
        processing_class=transformers.AutoTokenizer.from_pretrained(moved),
        **({"ref_model": opened(start, stage)} if stage == "dpo" else {}),
    )
    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    loss.backward()
    assert metrics["loss/total"] == pytest.approx(loss.item(), rel=1e-4)
    tensors = checkpoint_tensors(task.policy.model, gradient["actor"])
    for name, parameter in trainer.model.named_parameters():
        np.testing.assert_allclose(
            tensors[name], parameter.grad, rtol=2e-3, atol=1e-4, err_msg=name
        )


@pytest.mark.parametrize(
    ("stage", "family", "targets"),
    [
        ("sft", "llama", ()),
        ("sft", "gpt2", ("query", "value")),
        ("sft", "gpt_neox", ()),
        ("dpo", "phi3", ()),
        ("reward", "gemma3_text", ()),
        ("reward", "bert", ("output",)),
        ("reward", "distilbert", ()),
        ("reward", "roberta", ()),
    ],
)
def test_peft_opens_our_adapter_also_when_it_grew_from_another(tmp_path, stage, family, targets):
    is_encoder = family.endswith("bert") or family == "roberta"
    base = start = write_model(tmp_path / "base", family, labels=["a"] * is_encoder)
    lora, ids = (
        lm.LoRA(2, **({"targets": targets} if targets else {})),
        torch.tensor([[5, 4, 7, 9]]),
    )
    for name in ("first", "second"):
        with tiny_stage(stage, start, lora=lora).build() as task:
            agent = with_params(task, disturbed(task.new_variables(jax.random.key(0)).params))
        start, merged = (
            agent.save_adapter(name),
            opened(agent.save_pretrained(f"{name}-merged"), stage),
        )
        if stage == "reward":
            model = peft.AutoPeftModelForSequenceClassification.from_pretrained(name, num_labels=1)
        else:
            model = peft.AutoPeftModelForCausalLM.from_pretrained(name)
        assert model.peft_config["default"].base_model_name_or_path == str(base)
        with torch.no_grad():
            np.testing.assert_allclose(model(ids).logits, merged(ids).logits, atol=1e-4)


def test_an_adapter_that_peft_saved_is_a_start(tmp_path):
    base = write_model(tmp_path / "base", "phi3")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(opened(base, "sft"), config)
    model.save_pretrained("adapter")
    model.merge_and_unload().save_pretrained("merged")
    result = jaxppo.train(tiny_stage("sft", "adapter", learning_rate=0.0))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6),
        result.agent.params["actor"],
        load("merged")[1],
    )


@pytest.mark.parametrize(
    "name",
    ["gemma3", "llama3_1", "mistral_v2", "olmo3_instruct", "phi3", "qwen2_5", "qwen3", "smollm2"],
)
def test_real_templates_train_on_the_answers_and_nothing_of_the_others(name):
    template = (trl.chat_template_utils._CHAT_TEMPLATES_DIR / f"{name}.jinja").read_text()
    tokenizer = Tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=template)
    ends = ["<end_of_turn>", "<|eot_id|>", "<|end|>"]
    tokenizer.pretrained.add_special_tokens({"additional_special_tokens": ends})
    tokenizer._vocab_size += len(ends)
    # Phi-3 stops at its own end of a turn. For the others, the marker has to find theirs.
    stops = (tokenizer.pretrained.eos_token_id, len(tokenizer.pretrained) - 1)
    tokenizer.stop_tokens = lambda: stops
    chat = [
        {"role": "system", "content": "Rule"},
        user("Ask"),
        assistant("First"),
        user("Ask"),
        assistant("Last"),
    ]
    marker = LossMasker(tokenizer, 999)
    examples = load_examples(
        [chat], "data", for_language_model(marker, tokenizer), pairs=False, columns={}
    )
    pieces = tokenizer.spell(examples.tokens[examples.trained]).replace(
        "<think>\n\n</think>\n\n", ""
    )
    end = tokenizer.spell(examples.tokens[-1:])
    assert pieces.replace(" ", "") == f"First{end}Last{end}"
    assert examples.tokens[-1] in marker.stop_tokens
    assert all("Rule" in tokenizer.spell(examples.sequence(n)[0]) for n in range(len(examples)))
