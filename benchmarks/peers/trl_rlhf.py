"""The rlhf workload on TRL 0.11.4, the last release with the step-wise PPO trainer."""

import time

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

from benchmarks.peers.report import report
from benchmarks.workloads import from_argument

work, setting = from_argument()
torch.set_num_threads(setting["torch_threads"])
rows, new_tokens = work.batch_size, work.new_tokens
start = time.time()
config = PPOConfig(
    batch_size=rows,
    mini_batch_size=rows // work.minibatches,
    ppo_epochs=work.epochs,
    learning_rate=work.learning_rate,
    init_kl_coef=work.kl_coef,
    adap_kl_ctrl=False,
    early_stopping=False,
    seed=0,
)
tokenizer = AutoTokenizer.from_pretrained(work.model)
tokenizer.pad_token = tokenizer.eos_token
policy = AutoModelForCausalLMWithValueHead.from_pretrained(work.model)
trainer = PPOTrainer(config, policy, ref_model=None, tokenizer=tokenizer)
device = trainer.accelerator.device
# Without a stop token every row gets all of its new tokens, from the unaltered distribution.
policy.pretrained_model.generation_config.eos_token_id = None

reward_tokenizer = AutoTokenizer.from_pretrained(work.reward_model)
reward_model = AutoModelForSequenceClassification.from_pretrained(work.reward_model).to(device)
positive = reward_model.config.label2id["POSITIVE"]

prompts = list(work.prompts) * (rows // len(work.prompts))
queries = tokenizer(prompts, return_tensors="pt").input_ids.to(device)
assert queries.shape == (rows, work.prompt_tokens)

ends = []
for _ in range(work.iterations):
    with torch.no_grad():
        sequences = policy.generate(
            input_ids=queries,
            attention_mask=torch.ones_like(queries),
            max_new_tokens=new_tokens,
            do_sample=True,
            top_k=0,
            top_p=1.0,
            pad_token_id=tokenizer.pad_token_id,
        )
        texts = tokenizer.batch_decode(sequences, skip_special_tokens=True)
        inputs = reward_tokenizer(texts, padding=True, return_tensors="pt").to(device)
        rewards = reward_model(**inputs).logits.softmax(-1)[:, positive]
    responses = sequences[:, queries.shape[1] :]
    assert responses.shape == (rows, new_tokens)
    trainer.step(list(queries), list(responses), list(rewards))
    ends.append(time.time())
report(start, ends, ["trl", "transformers", "torch"])
