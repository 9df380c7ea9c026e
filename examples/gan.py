"""A GAN: two tasks that take turns, each with its own optimiser. Its samples are in the run's report.html.

python examples/gan.py              # scikit-learn's digits
python examples/gan.py images.npy   # small pictures: uint8, [image, channel, height, width]
"""

import argparse
import dataclasses
import math

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import stoker
from stoker import Mean, Optim, Stage, Task

LATENT = 32


class GAN(nn.Module):
    def __init__(self, shape, width=256):
        super().__init__()

        def mlp(inputs, outputs):
            hidden = nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)
            return nn.Sequential(*hidden, nn.Linear(width, outputs))

        self.generator = nn.Sequential(mlp(LATENT, math.prod(shape)), nn.Tanh(), nn.Unflatten(1, shape))
        self.critic = nn.Sequential(nn.Flatten(), mlp(math.prod(shape), 1))

    def sample(self, count):
        return self.generator(torch.randn(count, LATENT, device=next(self.parameters()).device))


def critic_loss(model, real, step):
    """No need to detach: in this task's steps, the generator gets no gradient."""
    of_real, of_fake = model.critic(real), model.critic(model.sample(len(real)))
    step.log("accuracy", Mean((of_real > 0).sum() + (of_fake < 0).sum(), 2 * len(real)))
    return Mean((F.softplus(-of_real) + F.softplus(of_fake)).sum(), len(real))


def generator_loss(model, real):
    return Mean(F.softplus(-model.critic(model.sample(len(real)))).sum(), len(real))


def stage(rows, steps, batch_size=64):
    adam = Optim(lr=1e-3, betas=(0.5, 0.999), weight_decay=0, schedule="constant", warmup=0, clip=None)
    averaged = dataclasses.replace(adam, lr=5e-4, average=0.99)
    tasks = {
        "critic": Task(rows, critic_loss, trains="critic", optim=adam),
        "generator": Task(rows, generator_loss, trains="generator", optim=averaged),
    }

    def watch(model, step):
        return {"samples": model.sample(64)}

    return Stage("gan", tasks, steps, batch_size, order=["critic", "generator"], watch=watch)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", nargs="?")
    parser.add_argument("--steps", type=int, default=10_000, help="of both tasks together")
    parser.add_argument("--out", default="runs/gan")
    given = parser.parse_args()

    brightness = np.load(given.images) / 255 if given.images else load_digits().images[:, None] / 16
    images = torch.from_numpy(2 * brightness - 1).float()
    torch.manual_seed(0)
    stoker.fit(GAN(images.shape[1:]), stage(images, given.steps), given.out, on_event=stoker.Progress())
    print(f"The samples are in {given.out}/report.html")


if __name__ == "__main__":
    main()
