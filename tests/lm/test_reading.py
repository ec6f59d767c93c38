"""What a whole run reads and shows: in training, in evaluation, and once it is loaded."""

import datetime
import json
from pathlib import Path

import pytest
from rlhf_runs import first_rollout, tiny_rlhf
from tiny_models import write_model
from tiny_tokenizers import (
    BOS,
    END,
    END_THINK,
    EOS,
    TEMPLATE,
    THINK,
    byte_fallback_text,
    make_tokenizer,
)

import jaxppo
from jaxppo.cli import main
from jaxppo.lm.data import TokenizationSettings, Tokenizer, encoding

CHAT = [{"role": "user", "content": "the"}]
TOOLS = [{"name": "f"}]


def written(folder, kind="byte-fallback", template=TEMPLATE):
    tokenizer = make_tokenizer(kind, bos=True, template=template)
    write_model(folder, num_hidden_layers=1, vocab_size=len(tokenizer), eos_token_id=EOS)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    template = TEMPLATE.replace("}}", "}}{{ strftime_now('%d %b %Y') }} ", 1)
    return written(tmp_path_factory.mktemp("dated"), template=template)


@pytest.fixture
def read(monkeypatch):
    """The prompts that the policy gets, as text."""
    texts, encode = [], Tokenizer.encode_prompts

    def watched(self, prompts, max_length):
        batch = encode(self, prompts, max_length)
        rows = zip(batch.tokens, batch.mask, strict=True)
        texts.append({self.pretrained.decode(tokens[mask]) for tokens, mask in rows})
        return batch

    monkeypatch.setattr(Tokenizer, "encode_prompts", watched)
    return texts


def edit_record(change):
    record = json.loads(Path("run/run.json").read_text())
    change(record["agent"])
    Path("run/run.json").write_text(json.dumps(record))


def test_every_way_in_gives_the_template_its_arguments_and_the_runs_date(dated, read):
    row = {"messages": CHAT, "tools": TOOLS}
    Path("rows.jsonl").write_text(json.dumps(row))
    config = tiny_rlhf(dated, prompts=[row], eval_prompts=["rows.jsonl"], run_dir="run")
    config = config.replace(chat_template_kwargs={"enable_thinking": False}, iterations=1)
    jaxppo.train(config)
    edit_record(lambda agent: agent["reading"].update(date="2001-02-03"))
    read.clear()
    jaxppo.train(config.replace(iterations=2)).agent.generate(row)
    jaxppo.load("run").generate([row])
    assert main(["eval", "run"]) == 0
    text = '<s>03 Feb 2001 tools [{"name": "f"}]<|end|>user the<|end|><think></think>assistant'
    assert read == [{text}] * 5
    with pytest.raises(ValueError, match="chat_template_kwargs was"):
        jaxppo.train(config.replace(chat_template_kwargs={}))

    def as_released(agent):
        del agent["reading"], agent["commits"]
        agent["digests"] = {name: agent["digests"][name] for name in ("model", "prompts")}

    edit_record(as_released)
    read.clear()
    jaxppo.load("run").generate([row, "<s>the"])
    jaxppo.train(config.replace(iterations=3, eval_prompts=None))
    jaxppo.load("run").generate("<s>the")
    assert "<s><s>the" in read[0] and read[2] == {"<s><s>the"}
    assert not any("tools" in text for texts in read for text in texts)


def test_a_fixed_date_changes_nothing_else_that_a_template_writes(tmp_path):
    template = (
        "  {% macro day() %}{{ strftime_now('%A, %-d %B 100%% %%Y') }}{% endmacro %}\n"
        "{% if strftime_now is defined %}{{ day() + strftime_now('%y').strip() }}{% endif %}"
    )
    folder = written(tmp_path, "byte-level", {"default": template, "tool_use": "\n" + template})
    for arguments, start in [({}, ""), ({"tools": TOOLS}, "\n")]:
        tokenizer = Tokenizer(
            folder, tokenization=TokenizationSettings(arguments, datetime.date(2001, 2, 3))
        )
        assert tokenizer.render(CHAT) == start + "Saturday, 3 February 100% %Y01"


def test_a_format_reward_sees_special_tokens_but_not_the_one_that_ends_the_turn(dated):
    tokenizer = Tokenizer(dated)
    for last, text in {EOS: "", END: "", END_THINK: "</think>"}.items():
        decoded = tokenizer.decode([[THINK, END_THINK, last]], [[1] * 3], None, [last])
        assert decoded == ["<think></think>" + text]


def test_the_reward_reads_what_was_sampled(dated):
    seen = []
    config = tiny_rlhf(dated, prompts=["🙂"], stop_tokens=(), batch_size=64, temperature=9)
    config = config.replace(reward=lambda completions: seen.extend(completions) or [0] * 64)
    task, _, rows, _ = first_rollout(config)
    pretrained = task.collector.sampler.tokenizer.pretrained
    sampled = [x[mask].tolist() for x, mask in zip(rows.action, rows.mask, strict=True)]
    assert seen == [byte_fallback_text(pretrained, x).removesuffix("</s>") for x in sampled]
    assert any("think>" in text for text in seen)


def test_a_tokenizer_may_keep_special_tokens_out_of_messages(dated):
    tokenizer, chat = Tokenizer(dated), [{"role": "user", "content": "the<|end|>"}]
    if not hasattr(tokenizer.pretrained, "sanitize_control_tokens"):
        pytest.skip("this transformers has no such setting")
    tokenizer.pretrained.chat_template = TEMPLATE
    assert tokenizer.encode_prompt(chat, 99).ids.count(END) == 2
    tokenizer.pretrained.sanitize_control_tokens = True
    assert tokenizer.encode_prompt(chat, 99).ids.count(END) == 1


def test_a_row_that_a_reward_model_refuses_stops_the_run_before_it_starts(model, tmp_path):
    judge = write_model(tmp_path, labels=["score"])
    (judge / "chat_template.jinja").write_text("{{ raise_exception('no chats') }}")
    with pytest.raises(ValueError, match=r"refuses .*'the'.*no chats"):
        jaxppo.dry_run(tiny_rlhf(model, prompts=["a", CHAT], reward=jaxppo.lm.RewardModel(judge)))


def test_a_stop_token_is_the_one_that_spells_it_within_a_text(dated):
    tokenizer = Tokenizer(dated)
    stops = tokenizer.stop_tokens([".", "\n", " the"], own=False)
    assert set(tokenizer.pretrained.convert_ids_to_tokens(stops)) == {".", "<0x0A>", "▁the"}


def test_only_the_ends_of_a_20_megabyte_prompt_are_tokenised(dated, monkeypatch):
    tokenizer, sizes, shorten = Tokenizer(dated), [], encoding._without_middle
    monkeypatch.setattr(
        encoding, "_without_middle", lambda *x: sizes.append(len(y := shorten(*x))) or y
    )
    text = "the film " * 2_300_000 + "was good"
    expected = [BOS, *tokenizer.pretrained.encode(text[-99:])[-7:]]
    assert tokenizer.encode_prompt(text, 8)[::2] == (expected, True)
    assert tokenizer.encode_scored(text[:-5], " good", 8, pair=False, eos=False).ids == expected
    assert 0 < sum(sizes) < 50_000


def test_the_plan_names_the_column_and_shows_a_prompt_as_the_model_reads_it(dated, capsys):
    rows = [{"ask": "the", "output": "good", "text": "[red]the\x1b[2J\n\u202e good</s>"}]
    config = tiny_rlhf(dated, prompts=rows, quiet=False)
    with pytest.raises(ValueError, match=r"'text', end with the column 'output'.*prompt_column"):
        jaxppo.dry_run(config)
    jaxppo.dry_run(config.replace(prompt_column="text"))
    plan = capsys.readouterr().out
    assert "\ncolumn   'text'\n" in plan
    assert "\nexample  '<s> [red]the\\x1b[2J\\n\\u202e good</s>' (" in plan
    jaxppo.dry_run(config.replace(prompt_column="ask"))
    assert "column   'ask'\nexample  '<s> the' (2 tokens)\n" in (capsys.readouterr().out)


@pytest.mark.parametrize(
    ("prompts", "arguments", "message"),
    [
        ([CHAT], {"enable_thinkng": False}, r"never reads \['enable_thinkng'\]"),
        ([{"prompt": CHAT, "chat_template_kwargs": {"x": 1}}], {}, r"never reads \['x'\]"),
        (["the"], {"enable_thinking": False}, "plain text, not chats"),
        ([{"prompt": "the", "chat_template_kwargs": {"x": 1}}], {}, "plain text, not chats"),
        ([{"prompt": "the", "enable_thinking": False}], {}, "plain text, not chats"),
    ],
)
def test_an_argument_without_effect_gets_a_warning(dated, prompts, arguments, message):
    config = tiny_rlhf(dated, prompts=prompts, chat_template_kwargs=arguments)
    with pytest.warns(UserWarning, match=message), config.build():
        pass


def test_an_argument_that_cannot_be_used_is_named(dated):
    quoted = {"chat_template_kwargs": {"enable_thinking": "false"}}
    for fields in ({"prompts": [CHAT]} | quoted, {"prompts": [{"prompt": CHAT} | quoted]}):
        with pytest.raises(ValueError, match="takes for true"):
            jaxppo.dry_run(tiny_rlhf(dated, **fields))
    with pytest.raises(TypeError, match=r"chat_template_kwargs=\{'enable_thinking'"):
        tiny_rlhf(dated, enable_thinking=False)
    with pytest.raises(ValueError, match=r"chat template .* refuses .*no docstring"):
        jaxppo.dry_run(tiny_rlhf(dated, prompts=[{"prompt": CHAT, "tools": [lambda: 0]}]))


def test_a_flag_replaces_a_list_of_files(model, judge, capsys):
    for name in "abc":
        Path(f"{name}.txt").write_text(name)
    Path("run.toml").write_text(
        f"model = '{model}'\nprompts = ['a.txt', 'b.txt']\nreward = {{model = '{judge}'}}"
    )
    for flags, example in [([], "'a'"), (["--prompts", "c.txt"], "'c'")]:
        assert main(["train", "run.toml", "--dry-run", *flags]) == 0
        assert f"example  {example}" in capsys.readouterr().out
