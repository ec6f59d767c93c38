"""Revisions and outages, and how a run knows its models again."""

import json
import shutil
import types
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from mock_hub import mock_hub
from rlhf_runs import tiny_rlhf
from safetensors.numpy import load_file, save_file
from tiny_models import write_model

import jaxppo
from jaxppo import lm
from jaxppo.cli import main
from jaxppo.lm.data import TokenizationSettings, Tokenizer
from jaxppo.lm.hub import TrainedRun, find_adapter, model_files
from jaxppo.lm.models import digests


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def folder(model):
    copy = Path(shutil.copytree(model, "model"))
    (copy / "generation_config.json").write_text('{"eos_token_id": [0, 5, 6]}')
    return copy


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("status", [503, 429, None])
@pytest.mark.parametrize(
    "file", ["*", "generation_config.json", "chat_template.jinja", "model.safetensors"]
)
def test_an_outage_is_never_a_missing_file(hub, folder, file, status):
    hub.push("org/policy", folder)
    hub.failures[file] = status
    with pytest.raises(ConnectionError, match=f"hub {'answered' if status else 'did not'}"):
        Tokenizer("org/policy").stop_tokens()
        model_files.weight_files("org/policy")


def test_a_cached_model_needs_no_hub_and_a_mirrors_404_is_a_missing_file(hub, folder, monkeypatch):
    hub.push("org/policy", folder)
    Tokenizer("org/policy")
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="generation_config.json"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert Tokenizer("org/policy").stop_tokens() == (0,)
    hub.failures["other.json"] = 404
    assert model_files.find_file("org/policy", "other.json") is None
    assert Tokenizer("org/policy").stop_tokens() == (0, 5, 6)
    hub.failures["*"] = 503
    tokenizer = Tokenizer("org/policy")
    assert tokenizer.stop_tokens() == (0, 5, 6) and tokenizer.has_chat_template


@pytest.mark.parametrize("status", [503, None])
def test_a_model_from_a_mirror_serves_again_when_the_hub_is_gone(hub, folder, judge, status):
    hub.is_mirror = True
    hub.push("org/policy", folder)
    hub.push("org/judge", judge)
    config = tiny_rlhf("org/policy", reward=lm.RewardModel("org/judge"), iterations=1)
    online = jaxppo.train(config.replace(run_dir="run"))
    hub.failures["*"] = status
    assert jaxppo.train(config).history["loss/total"] == online.history["loss/total"]
    export = jaxppo.load("run").save_pretrained("out")
    assert {0, 5, 6} <= set(Tokenizer(export).stop_tokens())
    model_files.require_file("org/policy", "generation_config.json").unlink()
    with pytest.raises(ConnectionError, match=r"generation_config\.json"):
        Tokenizer("org/policy").stop_tokens()
    with pytest.raises(ConnectionError, match="second shard"):
        model_files.require_file("org/policy", "second shard")


def cache_files(folder, but=None):
    """As another program would, which asks for nothing that the model lacks."""
    for path in folder.iterdir():
        if path.name != but:
            hf_hub_download("org/policy", path.name)


@pytest.mark.parametrize("status", [503, 429, None])
@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "tokenizer_config.json", "generation_config.json"]
)
def test_a_partly_filled_cache_stops_a_run_in_an_outage(hub, folder, file, is_mirror, status):
    hub.is_mirror = is_mirror
    hub.push("org/policy", folder)
    config = tiny_rlhf("org/policy")
    cache_files(folder)
    Tokenizer("org/policy").stop_tokens(), find_adapter("org/policy")
    model_files.require_file("org/policy", file).unlink()
    for blob in Path("cache").glob("*/blobs/*"):
        if blob.read_bytes() == (folder / file).read_bytes():
            blob.unlink()
    hub.failures["*"] = status
    with pytest.raises(ConnectionError, match=file), config.build():
        pass


def test_a_cache_that_another_program_filled_serves_only_when_it_is_declared_full(
    hub, folder, monkeypatch, recwarn
):
    hub.push("org/policy", folder)
    cache_files(folder)
    hub.failures["*"] = 503
    with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE=1"):
        Tokenizer("org/policy")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    tokenizer = Tokenizer("org/policy")
    assert tokenizer.has_chat_template and tokenizer.stop_tokens() == (0, 5, 6)
    assert find_adapter("org/policy") is None and model_files.weight_files("org/policy")
    assert not recwarn


def test_offline_a_file_that_the_cache_lists_but_lacks_stops_a_run(hub, folder, monkeypatch):
    hub.push("org/policy", folder)
    cache_files(folder, but="chat_template.jinja")
    listing = [types.SimpleNamespace(path=x.name) for x in folder.iterdir()]
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *_, **__: listing, False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match=r"lacks the chat_template\.jinja"):
        Tokenizer("org/policy")


def test_an_outage_hides_no_adapter_and_no_template_for_tools(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    hub.push("org/policy", folder)  # The mock lists no files.
    chat = [{"role": "user", "content": "a"}]
    with pytest.raises(ConnectionError, match="did not list the templates"):
        tools = [{"type": "function", "function": {"name": "f"}}]
        Tokenizer("org/policy", tokenization=TokenizationSettings({"tools": tools})).encode_prompt(
            chat, 9
        )
    hub.failures["adapter_config.json"] = 503
    with pytest.raises(ConnectionError, match=r"adapter_config\.json"):
        find_adapter("org/policy")
    model_files.weight_files("org/policy")
    with pytest.raises(ConnectionError, match=r"adapter_config\.json"):
        find_adapter("org/policy")


def test_a_chosen_template_replaces_the_models_own_for_tools_too(hub, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    hub.push("org/policy", folder)
    base = model_files.snapshot("org/policy")
    run = TrainedRun(Path("run"), 1, {"agent": {"chat_template": "stored"}})
    trained = model_files.Snapshot("run", run.folder, base=base, run=run)
    chat, tokenization = [{"role": "user", "content": "a"}], TokenizationSettings({"tools": []})
    assert Tokenizer(base, tokenization=tokenization, chat_template="given").render(chat) == "given"
    assert Tokenizer(trained, tokenization=tokenization).render(chat) == "stored"


def test_wrong_names_and_revisions_are_named(hub, folder):
    hub.push("org/policy", folder)
    with pytest.raises(FileNotFoundError, match=r"answered 401.*Check the name"):
        jaxppo.dry_run(tiny_rlhf("org/typo"))
    with pytest.raises(FileNotFoundError, match="no revision 'v9' of 'org/policy'"):
        jaxppo.dry_run(tiny_rlhf("org/policy", revision="v9"))
    with pytest.raises(ValueError, match=r"revision is 'v1'.*is a folder"):
        jaxppo.dry_run(tiny_rlhf(folder, revision="v1"))


def test_a_run_keeps_its_commits_when_the_hub_moves_on(hub, model, judge, capsys):
    commit, judge_commit = hub.push("org/policy", model, "v1"), hub.push("org/judge", judge)
    newer = write_model("newer", num_hidden_layers=1, seed=5, rms_norm_eps=0.5)
    hub.push("org/policy", newer, "v2")
    fields = {"reward": lm.RewardModel("org/judge"), "lora": lm.LoRA(rank=2), "run_dir": "run"}
    config = tiny_rlhf("org/policy", revision="v1", eval_prompts=["k"], **fields)
    jaxppo.train(config.replace(quiet=False, iterations=1))
    assert f"org/policy at {commit[:10]} (llama" in capsys.readouterr().out
    stored = json.loads(Path("run/run.json").read_text())["agent"]["commits"]
    assert [x["commit"] for x in stored.values()] == [commit, judge_commit]

    hub.push("org/policy", newer, "v1")
    hub.push("org/judge", write_model("judge", "gpt2", labels=["score"], seed=6, n_layer=1))
    shutil.rmtree("cache")
    resumed = jaxppo.train(config)
    local = jaxppo.train(
        config.replace(model=model, revision=None, reward=lm.RewardModel(judge), run_dir="local")
    )
    np.testing.assert_array_equal(resumed.history["loss/total"], local.history["loss/total"])
    assert main(["eval", "run", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["mean_return"] == pytest.approx(local.history["eval/return"][-1], abs=1e-5)
    for same_judge in (["--reward.model", str(judge)], ["--reward", "None"]):
        assert main(["eval", "run", *same_judge, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(report["returns"])
    assert main(["export", "run", "out"]) == 0
    assert "rms_norm_eps" not in Path("out/config.json").read_text()
    with pytest.raises(ValueError, match="model has changed"):
        jaxppo.train(config.replace(revision="v2"))


def test_a_resume_notices_a_new_head_new_labels_and_a_new_template(folder):
    settings = {"labels": ["bad", "good"], "vocab_size": 200_000, "num_hidden_layers": 1}
    judge = write_model("judge", "bert", **settings)
    config = tiny_rlhf(folder, reward=lm.RewardModel(judge, "good"), run_dir="run", iterations=1)
    jaxppo.train(config)

    def new_head(path):
        tensors, before = load_file(path), digests.of_sample(judge)
        save_file(tensors | {"classifier.weight": -tensors["classifier.weight"]}, path)
        assert digests.of_sample(judge) == before

    def new_labels(path):
        edit_json(path, id2label={0: "good", 1: "bad"})

    for path, change, named in [
        (judge / "model.safetensors", new_head, "reward.score's weights"),
        (judge / "config.json", new_labels, "reward.score's config"),
        (folder / "chat_template.jinja", lambda x: x.write_text("a"), "model's tokenizer"),
    ]:
        original = path.read_bytes()
        change(path)
        with pytest.raises(ValueError, match=named):
            jaxppo.train(config)
        if named == "model's tokenizer":
            with pytest.warns(UserWarning, match="chat template .* has changed"):
                jaxppo.load("run")
        path.write_bytes(original)
    (folder / "generation_config.json").unlink()
    with pytest.warns(UserWarning, match=r"keeps the stop tokens \(0, 5, 6, "):
        assert jaxppo.train(config).iterations == 1


def test_a_tokenizer_that_needs_its_own_code_is_refused_without_a_question(folder, capfd):
    (folder / "own.py").write_text("raise SystemExit('ran')")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    edit_json(folder / "tokenizer_config.json", **own)
    with pytest.raises(ValueError, match="jaxppo runs none") as raised:
        Tokenizer(folder)
    assert raised.value.__suppress_context__ and raised.value.__cause__ is None
    assert "trust_remote_code" not in str(raised.value) + "".join(capfd.readouterr())
