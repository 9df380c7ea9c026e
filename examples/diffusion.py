"""A diffusion model with an EMA of its weights. Its samples are in the run's report.html.

python examples/diffusion.py              # scikit-learn's digits
python examples/diffusion.py images.npy   # small pictures: uint8, [image, channel, height, width]
"""

import argparse
import math

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import stoker
from stoker import Mean, Optim, Stage, Task


class Denoiser(nn.Module):
    """A residual MLP, which is enough for small pictures. For larger ones, put a U-Net in its place."""

    def __init__(self, shape, width=256, layers=3):
        super().__init__()
        self.shape, pixels = shape, math.prod(shape)
        self.first, self.time = nn.Linear(pixels, width), nn.Linear(16, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(layers)
        )
        self.last = nn.Linear(width, pixels)

    def forward(self, noisy, t):
        states = self.first(noisy.flatten(1))
        time = self.time((math.pi * t[:, None] * torch.arange(16, device=t.device)).cos())
        for block in self.blocks:
            states = states + block(states + time)
        return self.last(states).view_as(noisy)


def signal_and_noise(t):
    """The cosine schedule, from a clean picture at t = 0 to pure noise at t = 1."""
    angle = t[:, None, None, None] * math.pi / 2
    return angle.cos(), angle.sin()


def loss(model, images):
    """The model predicts the clean picture. Stoker seeds these draws for each step."""
    t = torch.rand(len(images), device=images.device)
    alpha, sigma = signal_and_noise(t)
    error = model(alpha * images + sigma * torch.randn_like(images), t) - images
    return Mean(error.square().sum(), error.numel())


def sample(model, count=64, steps=50):
    """DDIM (Song et al., 2021)."""
    images = torch.randn(count, *model.shape, device=model.last.weight.device)
    for now in range(steps, 0, -1):
        t = images.new_full([count], now / steps)
        (alpha, sigma), clean = signal_and_noise(t), model(images, t).clamp(-1, 1)
        noise = (images - alpha * clean) / sigma
        alpha, sigma = signal_and_noise(t - 1 / steps)
        images = alpha * clean + sigma * noise
    return images


def stage(rows, val, steps, batch_size=128):
    optim = Optim(lr=2e-3, schedule="constant", average=0.995)
    task = Task(rows, loss, val)
    return Stage("main", task, steps, batch_size, optim, watch=lambda model, step: {"samples": sample(model)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", nargs="?")
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--out", default="runs/diffusion")
    given = parser.parse_args()

    brightness = np.load(given.images) / 255 if given.images else load_digits().images[:, None] / 16
    images = torch.from_numpy(2 * brightness - 1).float()
    cut = len(images) * 9 // 10
    torch.manual_seed(0)
    model = Denoiser(images.shape[1:])
    stoker.fit(model, stage(images[:cut], images[cut:], given.steps), given.out, on_event=stoker.Progress())
    print(f"The samples are in {given.out}/report.html")


if __name__ == "__main__":
    main()
