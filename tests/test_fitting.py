import re
import warnings

import pytest
from language_shapes import large_run, long_fine_tuning, write_shape
from probes import tiny

import jaxppo
from jaxppo import lm
from jaxppo._backends import backend
from jaxppo.run import memory_plan

GB = 10**9


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A 1B model with no weights to read."""
    return write_shape(tmp_path_factory.mktemp("llama"), "Llama-3.2-1B")


@pytest.fixture
def card(monkeypatch):
    """Gives each device that many bytes."""
    monkeypatch.setattr(memory_plan, "_on_cpus", lambda task: False)
    with backend.assume("gpu"):
        yield lambda size: monkeypatch.setattr(memory_plan, "_limit", lambda task: size)


def test_generation_holds_a_merged_copy_and_a_cache_for_the_real_prompts(llama, capsys):
    config = large_run(llama, 1, 20, lora=lm.LoRA(), max_new_tokens=9, batch_size=16, quiet=False)
    memory = jaxppo.dry_run(config)
    # Keys and values of 16 layers x 16 rows x 32 positions x 512 numbers. The prompt's 20 are
    # padded to 24, and the last new token is no input.
    assert memory["KV cache"] == 2 * 16 * 16 * 32 * 512 * 2
    merged = memory["frozen weights"] - 2 * 128_256 * 2048
    assert merged < memory["gradients and activations"] < 1.2 * merged
    total = sum(memory.values())
    assert f"{total / 1e6:,.1f} MB    during generation" in capsys.readouterr().out
    held_out = jaxppo.dry_run(config.replace(eval_prompts=["a" * 56] * 16))
    assert held_out["KV cache"] == memory["KV cache"] // 32 * (64 + 8)
    fewer = jaxppo.dry_run(config.replace(generation_batch_size=4))
    assert fewer["KV cache"] == memory["KV cache"] // 4


def test_a_sliding_window_bounds_the_cache(tmp_path):
    model = write_shape(tmp_path, "Llama-3.2-1B", model_type="mistral", sliding_window=128)
    assert jaxppo.dry_run(large_run(model, 1))["KV cache"] == 2 * 16 * 64 * 128 * 512 * 2


def test_a_dry_run_on_a_cpu_describes_a_cards_run(llama, capsys):
    config = large_run(llama, 1, dtype="auto", micro_batch_tokens=None, quiet=False)
    memory = jaxppo.dry_run(config)
    assert "all weights trained, bfloat16" in capsys.readouterr().out
    # A token keeps 1 MiB of activations, so 8 GB hold 14 x 512.
    assert memory == jaxppo.dry_run(config.replace(dtype="bfloat16", micro_batch_tokens=7168))


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"batch_size": 2048}, r"during generation: lower generation_batch_size \(now 2048\)"),
        ({"remat": False}, r"during the update: lower micro_batch_tokens .* or set remat=True\."),
        ({"micro_batch_tokens": 64}, "the update: lower max_prompt_tokens or max_new_tokens"),
        ({}, r"For the rest, train adapters with lora=lm.LoRA\(\), or raise model_shards"),
        ({"lora": lm.LoRA(), "dtype": "float32"}, 'For the rest, set dtype="bfloat16", or raise'),
    ],
)
def test_a_dry_run_names_what_would_lower_the_peak(fields, advice, llama, capsys):
    jaxppo.dry_run(large_run(llama, 1, quiet=False, **fields))
    assert re.search(advice, capsys.readouterr().out)


def test_only_shorter_rows_help_if_one_exceeds_the_budget(capsys, tmp_path):
    memory = jaxppo.dry_run(long_fine_tuning(tmp_path, 16_384).replace(quiet=False))
    printed = capsys.readouterr().out
    assert "during the update: lower max_length (a row of 16,384 tokens" in printed
    assert "micro_batch_tokens" not in printed and "remat" not in printed
    assert sum(memory.values()) < 27 * GB


@pytest.mark.four_cpus
def test_what_a_dry_run_says_of_this_machine_is_what_train_says(llama, capsys, monkeypatch):
    config = large_run(llama, 1, dtype="auto", lora=lm.LoRA(), batch_size=8, max_new_tokens=8)
    # A card's run would fit in so much, but a CPU holds the frozen weights in float32.
    monkeypatch.setattr(memory_plan, "_limit", lambda task: 5 * GB)
    assert sum(jaxppo.dry_run(config.replace(quiet=False)).values()) < 5 * GB
    with pytest.raises(ValueError, match="cannot fit on this machine's CPU") as refusal:
        jaxppo.train(config)
    assert f"here     {refusal.value}" in capsys.readouterr().out


@pytest.mark.parametrize(("setting", "share"), [("", 0.75), (".9", 0.9)])
def test_a_dry_run_asks_for_a_card_larger_than_the_run(setting, share, llama, capsys, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", setting)
    total = sum(jaxppo.dry_run(large_run(llama, 1, quiet=False)).values())
    assert f"{total / share / GB:.1f} GB or more" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("size", "fields", "advice"),
    [
        (18 * GB, {}, r"lora=lm.LoRA\(\), or raise model_shards \(now 1, with more devices\)"),
        (
            27 * GB,
            {"remat": False, "micro_batch_tokens": 16_384},
            r"lower micro_batch_tokens \(a micro-batch has 16,\d+\) or set remat=True",
        ),
        (40 * GB, {"batch_size": 2048}, "lower generation_batch_size"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_any_weight_is_read(
    size, fields, advice, llama, card, tmp_path
):
    card(size)
    with pytest.raises(ValueError, match=f"cannot fit.*has {size / GB:.1f} GB.*{advice}"):
        jaxppo.train(large_run(llama, 1, run_dir="run", **fields))
    assert not list(tmp_path.iterdir())


def test_a_run_that_is_close_gets_a_warning_and_one_that_fits_nothing(llama, card):
    config = large_run(llama, 1)
    total = sum(jaxppo.dry_run(config).values())
    with config.build() as task:
        card(total - 1)
        with pytest.warns(UserWarning, match="may not fit.*XLA_CLIENT_MEM_FRACTION"):
            memory_plan.check_fits(task)
        card(total)
        with warnings.catch_warnings(action="error"):
            memory_plan.check_fits(task)


def test_a_model_larger_than_the_hosts_memory_and_swap_is_refused(llama, monkeypatch, tmp_path):
    figures = tmp_path / "meminfo"
    figures.write_text("MemTotal: 7000000 kB\nMemFree: 5 kB\nSwapTotal: 2000000 kB\n")
    monkeypatch.setattr(memory_plan, "_MEMINFO", figures)
    with pytest.raises(ValueError, match=re.escape("has 9.2 GB")):
        jaxppo.train(large_run(llama, 1))


def test_a_rollout_too_large_for_a_card_is_refused(card):
    card(GB)
    with pytest.raises(ValueError, match=r"cannot fit.*lower num_envs or rollout_steps"):
        jaxppo.train(tiny(num_envs=2**16, rollout_steps=2**10, total_steps=2**26))


def test_the_check_runs_no_term_that_reads_what_only_a_rollout_has(card):
    card(GB)
    shown = jaxppo.Imitation(observations=[[0.0] * 4] * 4, actions=[0] * 4, kl_coef=0.1)
    config = tiny(env="CartPole-v1", imitation=shown)
    with config.build() as task:
        memory_plan.check_fits(task)
    assert jaxppo.dry_run(config) == jaxppo.dry_run(config.replace(imitation=None))


def test_a_network_too_large_for_the_host_is_refused(monkeypatch):
    monkeypatch.setattr(memory_plan, "_limit", lambda task: 8 * GB)
    with pytest.raises(ValueError, match=r"cannot fit.*smaller network"):
        jaxppo.train(tiny(network=jaxppo.networks.MLP((30_000, 30_000))))
