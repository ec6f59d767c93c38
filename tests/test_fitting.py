import re
import warnings

import pytest
from language_shapes import large_run, write_shape
from probes import tiny

import jaxppo
from jaxppo import lm
from jaxppo._devices import backend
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


def test_generation_holds_a_bfloat16_copy_and_a_cache_for_the_real_prompts(llama, capsys):
    config = large_run(llama, 1, 20, lora=lm.LoRA(), max_new_tokens=9, batch_size=16, quiet=False)
    memory = jaxppo.dry_run(config)
    # Keys and values of 16 layers x 16 rows x (24 + 9) slots x 512 numbers; 20 is padded to 24.
    assert memory["KV cache"] == 2 * 16 * 16 * 33 * 512 * 2
    copy = memory["frozen weights"] / 2
    assert copy < memory["gradients and activations"] < 1.2 * copy
    total = sum(memory.values())
    assert f"{total / 1e6:,.1f} MB    during generation" in capsys.readouterr().out
    held_out = jaxppo.dry_run(config.replace(eval_prompts=["a" * 56] * 16))
    assert held_out["KV cache"] == memory["KV cache"] // 33 * (64 + 9)
    grouped = jaxppo.dry_run(config.replace(group_size=8))
    assert grouped["KV cache"] == 2 * 16 * (2 * 24 + 16 * 9) * 512 * 2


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
            r"lower micro_batch_tokens \(now 16,384\) or set remat=True",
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
