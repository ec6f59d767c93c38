"""Every kind of export, opened by transformers or PEFT; and their files, opened by jaxppo."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from rlhf_runs import tiny_rlhf
from safetensors.numpy import load_file, save_file
from stage_runs import PAIRS, assistant, disturbed, tiny_stage, user
from tiny_models import STOP, STOP_ID, letter_tokenizer, load, write_model

import jaxppo
from jaxppo import lm
from jaxppo._backends.attention import Dense
from jaxppo.lm.models import head, transformer
from jaxppo.lm.rewards import Scorer
from jaxppo.task import Weights
from jaxppo.types import Variables

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out|save_embed)")
END, PAD = 33, 34
IDS = np.array([[5, END, 7, STOP_ID, 9, PAD, 4]])
LORA = lm.LoRA(2)


def base_model(folder, family="llama", *, tied=False, pad=None, config_pad=None):
    """`pad` is the tokenizer's pad token, and `config_pad` the config's."""
    depth = {"n_layer" if family == "gpt2" else "num_hidden_layers": 1}
    depth = {} if family == "gemma3_text" else depth
    settings = {"tie_word_embeddings": tied, "pad_token_id": config_pad, "vocab_size": 35}
    folder = write_model(Path(folder).absolute(), family, **settings, **depth)
    tokenizer = letter_tokenizer()
    tokenizer.add_tokens(["<|end|>", "<|filler|>"], special_tokens=True)
    tokenizer.pad_token = None if pad is None else tokenizer.convert_ids_to_tokens(pad)
    tokenizer.save_pretrained(folder)
    return folder


def trained(config):
    """An agent whose trained weights have all moved, and the parameters with which it runs."""
    with config.build() as task:
        variables = task.new_variables(jax.random.key(0))
        params = disturbed(variables.params)
        weights = Weights(params, None, None)
        whole = task.policy.actor(Variables(params, frozen=variables.frozen))
        return task.hooks.make_agent(weights), task.policy.model, whole


@functools.partial(jax.jit, static_argnums=0)
def logits(model, params):
    causal = Dense(np.tri(IDS.size, dtype=bool)[None])
    hidden, _ = transformer.forward(model, params, IDS, np.arange(IDS.size)[None], causal)
    return head.logits(model, params, hidden)


def opened(folder, kind="CausalLM"):
    if Path(folder, "config.json").exists():
        auto = getattr(transformers, f"AutoModelFor{kind}")
        model, report = auto.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        return model
    labels = {} if kind == "CausalLM" else {"num_labels": 1}
    return getattr(peft, f"AutoPeftModelFor{kind}").from_pretrained(folder, **labels)


def assert_logits(theirs, expected):
    with torch.no_grad():
        np.testing.assert_allclose(theirs.eval()(torch.tensor(IDS)).logits, expected, atol=1e-4)


def check_language_exports(config, name="out"):
    agent, model, params = trained(config)
    expected = logits(model, params)
    folders = [agent.save_pretrained(f"{name}-merged")]
    folders += [agent.save_adapter(name)] if config.lora else []
    for folder in folders:
        assert_logits(opened(folder), expected)
        np.testing.assert_allclose(logits(*load(folder)), expected, atol=1e-4)
        assert STOP_ID in transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    if config.lora:
        assert_logits(transformers.AutoModelForCausalLM.from_pretrained(name), expected)


def check_reward_exports(config, name="out"):
    agent = trained(config)[0]
    prompts, completions = ["a film", [user("hi")]], [" was good", "yes"]
    expected = agent.score(prompts, completions)
    folders = [agent.save_pretrained(f"{name}-merged")]
    folders += [agent.save_adapter(name)] if config.lora else []
    for folder in folders:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chat = tokenizer.apply_chat_template([user("hi"), assistant("yes")], tokenize=False)
        texts, model = [f"a film was good{STOP}", chat], opened(folder, "SequenceClassification")

        def scores(texts, model=model, tokenizer=tokenizer):
            ids = tokenizer(texts, padding=True, return_tensors="pt")
            return model(ids.input_ids, attention_mask=ids.attention_mask).logits[:, 0].tolist()

        np.testing.assert_allclose([scores([x])[0] for x in texts], expected, atol=1e-4)
        if folder.name == name:  # As TRL does, and as PEFT needs for a batch.
            model.config.pad_token_id = tokenizer.pad_token_id
        np.testing.assert_allclose(scores(texts), expected, atol=1e-4)
        again = Scorer(lm.RewardModel(folder))(prompts, completions).total
        np.testing.assert_allclose(again, expected, atol=1e-4)


@pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize(("tied", "pad"), [(True, None), (False, PAD)])
@pytest.mark.parametrize("stage", ["rlhf", "sft", "dpo"])
def test_a_language_model(stage, tied, pad, lora):
    base = base_model("base", tied=tied, pad=pad, config_pad=pad)
    config = tiny_rlhf(base) if stage == "rlhf" else tiny_stage(stage, base)
    check_language_exports(config.replace(lora=lora))


@pytest.mark.parametrize(
    ("family", "tied"),
    [("gpt2", True), ("gpt2", False), ("gpt_neox", False), ("gemma3_text", True)],
)
def test_trained_rows_under_other_names_and_scales(family, tied):
    check_language_exports(tiny_stage("sft", base_model("base", family, tied=tied), lora=LORA))


@pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize(
    ("family", "pad", "config_pad"),
    [
        ("gpt2", None, None),
        ("llama", STOP_ID, None),
        ("llama", PAD, None),
        ("llama", None, STOP_ID),
        ("llama", PAD, STOP_ID),
        ("llama", STOP_ID, PAD),
    ],
)
def test_a_reward_model(family, pad, config_pad, lora):
    base = base_model("base", family, tied=family == "gpt2", pad=pad, config_pad=config_pad)
    check_reward_exports(tiny_stage("reward", base, lora=lora))


@pytest.mark.parametrize(("tied", "lora"), [(True, LORA), (False, LORA), (True, None)])
def test_stages_on_top_of_a_run(tied, lora):
    first = tiny_stage("sft", base_model("base", tied=tied), lora=lora, run_dir="run", passes=0.1)
    jaxppo.train(first)
    check_language_exports(tiny_stage("dpo", "run", lora=LORA))
    check_reward_exports(tiny_stage("reward", "run", lora=LORA), "judge")


@pytest.mark.parametrize(
    ("family", "tied", "settings"),
    [
        ("llama", True, {"modules_to_save": ["embed_tokens"]}),
        ("llama", True, {"modules_to_save": ["lm_head"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", True, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("gpt2", True, {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
        ("gpt2", True, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("llama", True, {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", True, {"trainable_token_indices": [9, 5]}),
        ("llama", True, {"trainable_token_indices": {"lm_head": [9, 5]}}),
        ("llama", True, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [5]}}),
        ("llama", True, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [7]}}),
        ("llama", False, {"trainable_token_indices": [9, 5]}),
        ("gpt_neox", False, {"modules_to_save": ["lm_head"]}),
    ],
)
def test_pefts_adapter_that_changes_a_table_is_read_and_trained_on(family, tied, settings):
    torch.manual_seed(0)
    base = opened(base_model("base", family, tied=tied))
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **settings))
    for parameter in theirs.parameters():
        parameter.data += 0.3 * parameter.requires_grad * torch.randn_like(parameter)
    theirs.save_pretrained("theirs")
    assert_logits(opened("theirs"), logits(*load("theirs")))
    check_language_exports(tiny_stage("sft", "theirs", lora=LORA))


def test_an_adapter_beside_its_base_is_counted_once():
    base = base_model("base", tied=True)
    for file in trained(tiny_stage("sft", base, lora=LORA))[0].save_adapter("first").glob("adapt*"):
        file.rename(base / file.name)
    check_language_exports(tiny_stage("sft", base, lora=LORA))


def test_a_tied_checkpoint_that_stores_only_its_head():
    base = base_model("base", tied=True)
    tensors = load_file(base / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    assert_logits(opened(base), logits(*load(base)))
    check_language_exports(tiny_stage("sft", base, lora=LORA))
    check_reward_exports(tiny_stage("reward", base, lora=LORA), "judge")


def test_an_encoders_whole_embedding_stays_in_a_later_adapter():
    base = write_model(Path("base").absolute(), "bert", labels=["score"], num_hidden_layers=1)
    config = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=["word_embeddings"])
    theirs = peft.get_peft_model(opened(base, "SequenceClassification"), config)
    for parameter in theirs.parameters():
        parameter.data += 0.3 * parameter.requires_grad * torch.randn_like(parameter)
    theirs.save_pretrained("theirs")
    agent = trained(tiny_stage("reward", "theirs", lora=LORA))[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(agent.save_adapter("out"))
    ids = tokenizer("the film was good", return_tensors="pt").input_ids
    score = opened("out", "SequenceClassification")(ids).logits.item()
    assert score == pytest.approx(agent.score("the film", " was good"), abs=1e-4)


def test_without_added_tokens_an_adapter_is_plain_lora():
    lora = lm.LoRA(2, added_tokens=False)
    check_language_exports(tiny_stage("sft", base_model("base"), lora=lora))
    assert "trainable_token_indices" not in json.loads(Path("out/adapter_config.json").read_text())
    assert all(".lora_" in name for name in load_file("out/adapter_model.safetensors"))


def test_distilgpt2_as_a_reward_model_with_adapters():
    agent = trained(tiny_stage("reward", "distilbert/distilgpt2", data=PAIRS, lora=LORA))[0]
    ids = transformers.AutoTokenizer.from_pretrained(agent.save_adapter("out"))(
        f"It was good{STOP}"
    )
    theirs = opened("out", "SequenceClassification")(torch.tensor([ids.input_ids])).logits.item()
    assert theirs == pytest.approx(agent.score("It was", " good"), abs=2e-3)
