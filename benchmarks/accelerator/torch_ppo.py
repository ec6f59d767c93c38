"""PPO on CartPole in plain PyTorch: the envs on the card, seeds in a batch, one CUDA graph.

It has jaxppo's network, batch, epochs and precision. It does a little less: a time limit counts as
the end of the task, and nothing is logged or saved.
"""

import itertools
import math
import time

import torch

from benchmarks.accelerator import sizes, torch_tools


def main(workload, option=None):
    time_ppo(PPO, workload, option)


def time_ppo(kind, workload, option):
    work, device = sizes.of(workload), torch_tools.open_device()
    members, start = work.members, time.perf_counter()
    ppo = kind(work, members, device, torch_tools.compiler(option))
    iterate = torch_tools.replayed(ppo.iterate, device)

    def iterate_and_report():
        iterate()
        return ppo.mean_return.item(), members * work.steps

    note = "autocast, " * (work.dtype != "float32")
    torch_tools.time_iterations(iterate_and_report, work.iterations, start, device, note)


def cartpole(state, action):
    """Returns the next state, `[..., 4]`, and whether the pole fell or the cart left the track."""
    _, speed, tilt, spin = state.unbind(-1)
    sin, cos = tilt.sin(), tilt.cos()
    push = (action * 20.0 - 10.0 + 0.05 * spin**2 * sin) / 1.1
    spin_up = (9.8 * sin - cos * push) / (2 / 3 - 0.05 / 1.1 * cos**2)
    speed_up = push - 0.05 / 1.1 * spin_up * cos
    state = state + 0.02 * torch.stack([speed, speed_up, spin, spin_up], -1)
    return state, (state[..., 0].abs() > 2.4) | (state[..., 2].abs() > math.radians(12))


def network(members, widths, last_gain, device):
    """Returns a kernel and a bias for each layer. Every tensor here has the seeds first."""
    layers = []
    for index, (inputs, outputs) in enumerate(itertools.pairwise(widths), 2):
        # On the host, where a batch of small factorisations is quicker.
        q, r = torch.linalg.qr(torch.randn(members, max(inputs, outputs), min(inputs, outputs)))
        q = q * r.diagonal(dim1=1, dim2=2).sign()[:, None]
        kernel = (q.mT if inputs < outputs else q) * (last_gain if index == len(widths) else 2**0.5)
        arrays = kernel.contiguous(), torch.zeros(members, 1, outputs)
        layers.append([x.to(device).requires_grad_() for x in arrays])
    return layers


def dense(x, kernel, bias):
    if torch.compiler.is_compiling():  # It fuses a separate bias with what follows.
        product = x @ kernel
        return product + bias.to(product.dtype)
    if len(kernel) == 1:  # cuBLAS adds the bias within the product, but not for a batch.
        return torch.addmm(bias.flatten(), x.squeeze(0), kernel.squeeze(0))[None]
    return torch.baddbmm(bias, x, kernel)


def apply(layers, x, dtype):
    """Takes the products in `dtype`, and returns float32."""
    with torch.autocast(x.device.type, torch.bfloat16, dtype != torch.float32, cache_enabled=False):
        for layer in layers[:-1]:
            x = dense(x, *layer).tanh()
        return dense(x, *layers[-1]).float()


def log_prob_of(lean, action):
    """`lean` is the second logit less the first."""
    return torch.nn.functional.logsigmoid(torch.where(action, lean, -lean))


def lean_of(logits):
    return logits[..., 1] - logits[..., 0]


def act(lean, state, age):
    """Draws the actions, steps the envs, and resets those that end."""
    action = torch.rand_like(lean) < lean.sigmoid()
    moved, fell = cartpole(state, action)
    age = age + 1
    ended = fell | (age >= 500)
    state = torch.where(ended[..., None], torch.rand_like(state) * 0.1 - 0.05, moved)
    return state, age * ~ended, action, lean, ended, age * ended


def env_step(actor, state, age, dtype):
    return act(lean_of(apply(actor, state, dtype)), state, age)


def clipped_loss(lean, value, batch):
    """The sum of each seed's own loss."""
    action, old_log_prob, advantage, target = batch[..., 4:8].unbind(-1)
    ratio = (log_prob_of(lean, action > 0) - old_log_prob).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    return (0.5 * (value - target) ** 2 - gain).mean(1).sum()


def loss(actor, critic, batch, dtype):
    logits, value = (apply(layers, batch[..., :4], dtype) for layers in (actor, critic))
    return clipped_loss(lean_of(logits), value[..., 0], batch)


class PPO:
    def __init__(self, work, members, device, compiler):
        torch.manual_seed(work.seed)
        self.work, self.dtype = work, getattr(torch, work.dtype)
        self.params = self.make_networks(members, device, compiler)
        self.optimizer = torch.optim.Adam(
            self.params, work.learning_rate, eps=1e-5, fused=True, capturable=device.type == "cuda"
        )
        self.state = torch.rand(members, work.envs, 4, device=device) * 0.1 - 0.05
        self.age = torch.zeros(members, work.envs, device=device)
        self.mean_return = torch.zeros((), device=device)

    def make_networks(self, members, device, compiler):
        """Returns their parameters."""
        self.env_step, self.loss, self.apply = map(compiler, (env_step, loss, apply))
        self.actor = network(members, (4, *self.work.hidden, 2), 0.01, device)
        self.critic = network(members, (4, *self.work.hidden, 1), 1.0, device)
        return [x for layer in self.actor + self.critic for x in layer]

    def iterate(self):
        batch = self.collect()
        for _ in range(self.work.epochs):
            order = torch.rand(batch.shape[:2], device=batch.device).argsort(1)
            for rows in order.chunk(self.work.minibatches, 1):
                minibatch = batch.gather(1, rows[..., None].expand(-1, -1, batch.shape[2]))
                self.descend(self.loss(self.actor, self.critic, minibatch, self.dtype))

    @torch.no_grad()
    def collect(self):
        actor = [[x.to(self.dtype) for x in layer] for layer in self.actor]  # Not at each step.
        states, age, steps = [self.state], self.age, []
        for _ in range(self.work.rollout_steps):
            state, age, *step = self.env_step(actor, states[-1], age, self.dtype)
            states.append(state)
            steps.append(step)
        states = torch.stack(states, 1)
        value = self.apply(self.critic, states.flatten(1, 2), self.dtype).view(states.shape[:3])
        return self.end_rollout(states, age, steps, value).flatten(1, 2)

    def end_rollout(self, states, age, steps, value):
        """Returns `[seeds, time, envs, 8]`: the observation, and four numbers for the loss."""
        work, state = self.work, states[:, -1]
        action, lean, ended, returns = (torch.stack(x, 1) for x in zip(*steps, strict=True))
        self.state.copy_(state)
        self.age.copy_(age)
        self.mean_return.copy_((returns.sum((1, 2)) / ended.sum((1, 2))).nanmean())

        discount = work.gamma * ~ended
        advantage = 1 + discount * value[:, 1:] - value[:, :-1]
        for t in reversed(range(work.rollout_steps - 1)):
            advantage[:, t].addcmul_(discount[:, t], advantage[:, t + 1], value=work.gae_lambda)
        target = advantage + value[:, :-1]
        std, mean = torch.std_mean(advantage, (1, 2), keepdim=True)
        numbers = (
            action.float(),
            log_prob_of(lean, action),
            (advantage - mean) / (std + 1e-8),
            target,
        )
        return torch.cat([states[:, :-1], torch.stack(numbers, -1)], -1)

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.clip_gradients()
        self.optimizer.step()

    def clip_gradients(self):
        norms = [torch.linalg.vector_norm(x.grad, dim=(1, 2)) for x in self.params]
        scale = (0.5 / torch.linalg.vector_norm(torch.stack(norms), dim=0)).clamp(max=1)
        for x in self.params:
            x.grad.mul_(scale[:, None, None])
