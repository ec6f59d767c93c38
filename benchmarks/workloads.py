"""The work that every side of a benchmark does. Peers import it, so it needs no package."""

import dataclasses
import json
import random
import sys


@dataclasses.dataclass(frozen=True)
class Control:
    """Separate actor and critic, without normalisers, annealing or KL early stopping."""

    env: str
    envs: int
    iterations: int
    rollout_steps: int = 128
    epochs: int = 4
    minibatches: int = 4
    learning_rate: float = 3e-4
    gamma: float = 0.99
    gae_lambda: float = 0.95
    initial_log_std: float = 0.0
    hidden: tuple[int, ...] = (64, 64)
    seed: int = 0

    @property
    def steps(self):
        return self.envs * self.rollout_steps


@dataclasses.dataclass(frozen=True)
class Untuned:
    """A library's own choice of settings for an env, scored by its last greedy policy."""

    env: str
    steps: int
    seed: int = 0

    episodes = 32
    scoring_seed = 1_000_000


@dataclasses.dataclass(frozen=True)
class RLHF:
    """All weights are trained in float32, with a value head on the policy's trunk."""

    batch_size: int = 32
    new_tokens: int = 16
    iterations: int = 4
    epochs: int = 2
    minibatches: int = 2

    model = "distilbert/distilgpt2"
    reward_model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    prompt_tokens = 8
    prompts = (
        "I went to see this film and it",
        "The first thing to say about it is",
        "After two hours in the cinema I felt",
        "The acting in this movie is, well",
    )
    learning_rate = 3e-5
    kl_coef = 0.05

    @property
    def steps(self):
        return self.batch_size * self.new_tokens


_SYSTEM = (
    "You are a careful assistant for a public library, and you answer the questions of visitors of "
    "all ages. Keep to the facts that you are sure of, and say so when you are not sure. Use plain "
    "words and whole sentences, and explain any term that a child would not know. Do not make "
    "lists, do not repeat the question, and do not offer further help. Give your whole answer in "
    "one or two short sentences, and then stop."
)
_TOPICS = (
    *("rivers", "glaciers", "bees", "volcanoes", "bridges", "comets", "whales", "deserts"),
    *("violins", "maps", "clocks", "forests", "magnets", "islands", "trains", "clouds"),
)
# The model answers these in about 45 tokens on average.
_QUESTIONS = (
    *("What is the capital of Peru?", "What is the capital of Japan?", "Who wrote Hamlet?"),
    *("How many legs does a spider have?", "Who painted the Mona Lisa?", "Where do penguins live?"),
    *("Which planet is the largest?", "When does water freeze?"),
)
_NOTES = (
    *("A visitor asked about {} on day {}.", "The book about {} is on shelf {}."),
    *("Our talk about {} drew {} people.", "A film about {} was lent {} times."),
)


@dataclasses.dataclass(frozen=True)
class GRPO:
    """All weights are trained in float32, in one gradient step. Completions end when they end."""

    prompts: int = 2
    group_size: int = 8
    shared_opening: bool = True
    """One system message for all. Otherwise each chat has 20 to 400 tokens of its own."""
    iterations: int = 4
    seed: int = 0

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    new_tokens = 96
    micro_batches = 4
    learning_rate = 1e-6
    kl_coef = 0.04

    @property
    def batch_size(self):
        return self.prompts * self.group_size

    def chats(self):
        """One for each prompt of the run. The texts are model-written."""
        draw, count, chats = random.Random(self.seed), self.prompts * self.iterations, []
        for index in range(count):
            notes = [
                draw.choice(_NOTES).format(draw.choice(_TOPICS), draw.randrange(10, 100))
                for _ in range(round(36 * index / max(count - 1, 1)))
            ]
            system = _SYSTEM if self.shared_opening else " ".join(notes)
            question = _QUESTIONS[index % len(_QUESTIONS)]
            chats.append(
                [{"role": "system", "content": system}, {"role": "user", "content": question}]
            )
        return chats


@dataclasses.dataclass(frozen=True)
class Supervised:
    """Fine-tuning or DPO of all weights in float32, on chats of one to three exchanges."""

    stage: str
    iterations: int = 5
    seed: int = 0

    model = GRPO.model
    batch_size = 8
    learning_rate = 1e-6

    def rows(self, count=None):
        """One pass. The texts are drawn from model-written sentences."""
        draw, rows = random.Random(self.seed), []

        def message(role, most):
            sentences = 1 + int(most * draw.random() ** 2)
            texts = (
                draw.choice(_NOTES).format(draw.choice(_TOPICS), draw.randrange(10, 100))
                for _ in range(sentences)
            )
            return {"role": role, "content": " ".join(texts)}

        for _ in range(count or self.iterations * self.batch_size):
            turns = [("user", 5), ("assistant", 12)] * draw.choice([1, 1, 2, 3])
            *prompt, answer = (message(*turn) for turn in turns)
            pair = {"prompt": prompt, "chosen": [answer], "rejected": [message("assistant", 12)]}
            rows.append(pair if self.stage == "dpo" else {"messages": [*prompt, answer]})
        return rows


def distinct_words(completions, **_):
    """GRPO's rule. It hardly changes the lengths in a few iterations."""
    texts = [x if isinstance(x, str) else x[-1]["content"] for x in completions]
    return [len(set(text.split())) / max(len(text.split()), 1) for text in texts]


WORKLOADS = {
    "small": Control("CartPole-v1", envs=4, iterations=200),
    "wide": Control("CartPole-v1", envs=64, iterations=50),
    "host": Control("HalfCheetah-v5", envs=16, iterations=20, epochs=10, minibatches=32),
    "rlhf": RLHF(),
}
LARGE_WORKLOADS = {
    "wide-large": Control("CartPole-v1", envs=4096, iterations=10, hidden=(256, 256)),
    "rlhf-large": RLHF(batch_size=256, new_tokens=128, iterations=6, minibatches=8),
}
"""Added on an accelerator."""
GRPO_WORKLOADS = {
    "grpo": GRPO(),
    "grpo-mixed": GRPO(prompts=8, group_size=2, shared_opening=False, iterations=2),
}
HELD_OUT = {
    "Ant-v5": 307_200,
    "BipedalWalkerHardcore-v3": 307_200,
    "Humanoid-v5": 307_200,
    "HumanoidStandup-v5": 102_400,
    "InvertedPendulum-v5": 102_400,
    "Pusher-v5": 307_200,
    "Reacher-v5": 102_400,
    "Swimmer-v5": 102_400,
    "Taxi-v4": 204_800,
}
"""Envs, with their steps, that no setting of `presets.auto` may be chosen on."""
SUPERVISED_WORKLOADS = {"sft": Supervised("sft"), "dpo": Supervised("dpo", iterations=3)}


def flops_per_step(work):
    """Of the products with weights that the algorithm needs: 2 forwards, and 4 more backwards."""
    passes = 1 + 3 * work.epochs
    if isinstance(work, Control):
        inputs, outputs = {"CartPole-v1": (4, 2), "HalfCheetah-v5": (17, 6)}[work.env]
        trunk = sum(a * b for a, b in zip((inputs, *work.hidden), work.hidden, strict=False))
        return 2 * passes * (2 * trunk + work.hidden[-1] * (outputs + 1))
    # Both models have 6 layers of width 768. The reference adds a pass, and the reward reads all.
    body, head, tokens = 6 * 12 * 768**2, 50_257 * 768, work.prompt_tokens + work.new_tokens
    policy = body * (tokens - 1) + head * work.new_tokens
    return 2 * ((passes + 1) * policy + body * tokens) / work.new_tokens


def to_argument(work, **setting):
    return json.dumps([type(work).__name__, dataclasses.asdict(work), setting])


def from_argument():
    """Returns the work that a side's process was given, and the side's own setting."""
    kind, fields, setting = json.loads(sys.argv[1])
    kinds = {x.__name__: x for x in (Control, Untuned, RLHF, GRPO, Supervised)}
    return kinds[kind](**fields), setting
