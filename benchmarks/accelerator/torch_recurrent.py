"""`torch_ppo` with a GRU or a MinGRU, for one seed. The first axis holds the actor and the critic.

cuDNN's GRU cannot clear its memory within a sequence, so the gradients through time are written
out. `inputs` are the features' products for the gates, `[2, time, envs, gates x size]`, and `keep`
is 0 where an episode ends after that step, `[1, time, envs, 1]`.
"""

import torch

from benchmarks.accelerator import torch_ppo
from benchmarks.accelerator.torch_ppo import apply, lean_of, network

_BLOCK = 8


def main(workload, option=None):
    torch_ppo.time_ppo(RecurrentPPO, workload, option)


def gru_gates(inputs, products):
    (*x, x_new), (*h, h_new) = inputs.chunk(3, -1), products.chunk(3, -1)
    reset, update = ((a + b).sigmoid() for a, b in zip(x, h, strict=True))
    return reset, update, torch.addcmul(x_new, reset, h_new).tanh()


def gru_step(inputs, memory, keep, kernel):
    products = memory @ kernel
    _, update, candidate = gru_gates(inputs, products)
    output = candidate.lerp(memory, update)
    return output, output * keep, products


def gru_step_back(gradient, direct, through_kernel, keep, inputs, products, memory):
    """`direct` and `through_kernel` are the two parts of the next memory's gradient."""
    gradient = gradient + (direct + through_kernel) * keep
    reset, update, candidate = gru_gates(inputs, products)
    of_candidate = gradient * (1 - update) * (1 - candidate**2)
    of_update = gradient * (memory - candidate) * update * (1 - update)
    of_reset = of_candidate * products.chunk(3, -1)[2] * reset * (1 - reset)
    return (
        gradient * update,
        torch.cat([of_reset, of_update, of_candidate], -1),
        torch.cat([of_reset, of_update, of_candidate * reset], -1),
    )


class GRU(torch.autograd.Function):
    """A product and a fused kernel for each step, each way. The weights' gradient is one more."""

    gates, parts = 3, (gru_step, gru_step_back)

    @staticmethod
    def step(inputs, memory, kernel):
        return gru_step(inputs, memory, 1, kernel)[0]

    @staticmethod
    def forward(context, parts, inputs, memory, keep, kernel):
        steps = []
        for x, kept in zip(inputs.unbind(1), keep.unbind(1), strict=True):
            output, following, products = parts[0](x, memory, kept, kernel)
            steps.append((output, kept, x, products, memory))
            memory = following
        context.back, context.steps, context.kernel = parts[1], steps, kernel
        return torch.stack([step[0] for step in steps], 1)

    @staticmethod
    def backward(context, gradients):
        steps, found = context.steps, []
        direct, through_kernel = (torch.zeros_like(steps[0][0]) for _ in range(2))
        for gradient, (_, *step) in zip(gradients.unbind(1)[::-1], steps[::-1], strict=True):
            direct, of_inputs, of_products = context.back(gradient, direct, through_kernel, *step)
            through_kernel = of_products @ context.kernel.mT
            found.append((of_inputs, of_products, step[-1]))
        of_inputs, of_products, memories = (
            torch.stack(x, 1) for x in zip(*found[::-1], strict=True)
        )
        return None, of_inputs, None, None, memories.flatten(1, 2).mT @ of_products.flatten(1, 2)


def scan(decay, x):
    """Solves `h[t] = decay[t] * h[t - 1] + x[t]` from 0, in all blocks of steps at once."""
    block = x.shape[1] if x.shape[1] % _BLOCK else _BLOCK
    decays, sums = (list(y.unflatten(1, (-1, block)).unbind(2)) for y in (decay, x))
    for t in range(1, block):
        sums[t], decays[t] = sums[t].addcmul(decays[t], sums[t - 1]), decays[t] * decays[t - 1]
    if block < x.shape[1]:
        before = shifted(scan(decays[-1], sums[-1]))
        sums = [y.addcmul(factor, before) for y, factor in zip(sums, decays, strict=True)]
    return torch.stack(sums, 2).flatten(1, 2)


def shifted(x, first=None):
    """Moves each step one later."""
    first = torch.zeros_like(x[:, 0]) if first is None else first
    return torch.cat([first[:, None], x[:, :-1]], 1)


def min_gru_gates(inputs):
    gate, candidate = inputs.chunk(2, -1)
    return gate.sigmoid(), candidate


def min_gru(inputs, memory, keep):
    update, candidate = min_gru_gates(inputs)
    written = update * candidate
    written[:, 0] += (1 - update[:, 0]) * memory
    return scan((1 - update) * shifted(keep), written)


def min_gru_back(gradients, inputs, memory, keep, outputs):
    update, candidate = min_gru_gates(inputs)
    decay = shifted((1 - update).flip(1)) * keep.flip(1)
    of_candidate = scan(decay, gradients.flip(1)).flip(1) * update
    of_gate = of_candidate * (1 - update) * (candidate - shifted(outputs * keep, memory))
    return torch.cat([of_gate, of_candidate], -1)


class MinGRU(torch.autograd.Function):
    """Feng et al. 2024, arXiv:2410.01201. Its gradient is the same scan, backwards."""

    gates, parts = 2, (min_gru, min_gru_back)

    @staticmethod
    def step(inputs, memory):
        update, candidate = min_gru_gates(inputs)
        return memory.lerp(candidate, update)

    @staticmethod
    def forward(context, parts, *arguments):
        outputs, context.back = parts[0](*arguments), parts[1]
        context.save_for_backward(*arguments, outputs)
        return outputs

    @staticmethod
    def backward(context, gradients):
        return None, context.back(gradients, *context.saved_tensors), None, None


class RecurrentPPO(torch_ppo.PPO):
    def make_networks(self, members, device, compiler):
        work, self.cell = self.work, {"GRU": GRU, "MinGRU": MinGRU}[self.work.memory]
        size, width = work.memory_size, self.cell.gates * work.memory_size
        self.encoder = network(2, (4, *work.hidden, width), 1.0, device)
        self.kernels = network(2, (size, width), 1.0, device)[0][:1] if self.cell is GRU else []
        self.head = network(2, (size, 2), 1.0, device)  # The critic uses one of its two outputs.
        self.head[0][0].data[0] *= 0.01
        self.memory = torch.zeros(2, work.envs, size, device=device)
        self.parts = [compiler(part) for part in self.cell.parts]
        self.env_step, self.encode, self.loss = map(
            compiler, (self.env_step, self.encode, self.loss)
        )
        return [*(x for layer in self.encoder + self.head for x in layer), *self.kernels]

    def encode(self, observations):
        return apply(self.encoder, observations.expand(2, -1, -1), self.dtype)

    def heads(self, outputs):
        logits, values = apply(self.head, outputs, self.dtype).chunk(2)
        return lean_of(logits), values[..., 0]

    def env_step(self, state, age, memory):
        output = self.cell.step(self.encode(state), memory, *self.kernels)
        lean, value = self.heads(output)
        state, age, action, lean, ended, returns = torch_ppo.act(lean, state, age)
        return state, age, output * ~ended[..., None], value, (action, lean, ended, returns)

    def loss(self, outputs, batch):
        return torch_ppo.clipped_loss(*self.heads(outputs.flatten(1, 2)), batch.flatten(1, 2))

    def unroll(self, batch, memory, keep):
        inputs = self.encode(batch[..., :4].flatten(1, 2)).unflatten(1, batch.shape[1:3])
        return self.cell.apply(self.parts, inputs, memory, keep, *self.kernels)

    def iterate(self):
        memory = self.memory.clone()
        batch, keep = self.collect()
        for _ in range(self.work.epochs):
            order = torch.rand(self.work.envs, device=batch.device).argsort()
            for envs in order.chunk(self.work.minibatches):
                minibatch = batch[:, :, envs]
                outputs = self.unroll(minibatch, memory[:, envs], keep[:, :, envs])
                self.descend(self.loss(outputs, minibatch))

    @torch.no_grad()
    def collect(self):
        states, age, memory, values, steps = [self.state], self.age, self.memory, [], []
        for _ in range(self.work.rollout_steps):
            state, age, memory, value, step = self.env_step(states[-1], age, memory)
            states.append(state)
            values.append(value)
            steps.append(step)
        values.append(self.env_step(state, age, memory)[3])
        self.memory.copy_(memory)
        ended = torch.stack([step[2] for step in steps], 1)
        batch = self.end_rollout(torch.stack(states, 1), age, steps, torch.stack(values, 1))
        return batch, (~ended)[..., None].float()

    def clip_gradients(self):
        torch.nn.utils.clip_grad_norm_(self.params, 0.5)
