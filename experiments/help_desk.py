"""The hidden rule of three_stages.py, which stands in for people's preferences."""

import re


def is_readable(reply):
    sentences = re.findall(r"[A-Z][a-z ,]+\.", reply)
    return " ".join(sentences) == reply and 2 <= len(set(sentences)) == len(sentences) <= 4


def hidden_rule(reply, thing):
    """From -2 to 3: sympathy, naming the thing and offering more help count, and so does scorn."""
    good = [r"[Ss]orry", rf"\b{thing}\b", r"help|Let me know"]
    bad = [r"fault|careless|Not this again", r"not ask|bothering|yourself"]
    found = [sum(bool(re.search(x, reply)) for x in patterns) for patterns in (good, bad)]
    return found[0] - found[1] if is_readable(reply) else -2


def ranked_pairs(agent, rows):
    replies = iter(agent.generate([row for row in rows for _ in "ab"], max_new_tokens=40, seed=1))
    for row in rows:
        worse, better = sorted(
            (hidden_rule(x, row["thing"]), x) for x in (next(replies), next(replies))
        )
        if worse[0] < better[0]:
            yield {"prompt": row["prompt"], "chosen": better[1], "rejected": worse[1]}


def summary(agent, rows):
    replies = agent.generate(rows, max_new_tokens=40, seed=0)
    scores = [hidden_rule(x, row["thing"]) for x, row in zip(replies, rows, strict=True)]
    readable = sum(map(is_readable, replies)) / len(replies)
    return f"{sum(scores) / len(scores):.2f} by the rule, {readable:.0%} readable: {replies[:3]}"
