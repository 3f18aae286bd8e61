"""A small model and its training loop. No size divides by 3."""

import torch
from torch import nn

from shardfit.distributed.ranks import host_group
from shardfit.distributed.store_barrier import store_barrier
from support.twins import batches


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 11), nn.Linear(11, 7)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(7, 2)  # fewer rows than ranks

    def encode(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.encode(x)) * self.scale


def host_exchanges():
    """So far: on the host's group, and through the store."""
    return host_group()._get_sequence_number_for_group() + store_barrier().position


def square(model, x):
    return model(x).square().mean()


def train(accelerator, model=None, make=None, loss=square, after_backward=None, after_step=None, shape=(4, 7)):
    """Yields the losses, what the callbacks return, and the final weights."""
    model = model or Net()
    optimizer = make(model) if make else torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model, optimizer = accelerator.prepare(model, optimizer)
    for x in batches(accelerator, shape):
        yield (value := loss(model, x))
        accelerator.backward(value)
        yield after_backward and after_backward(model)
        optimizer.step()
        optimizer.zero_grad()
        yield after_step and after_step(model)
    yield accelerator.get_state_dict(model)
