"""Two stages in one run: an autoencoder, then a classifier on the codes of its frozen encoder."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import stoker
from stoker import Mean, Optim, Select, Stage, Task

pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
train, val = slice(0, 1500), slice(1500, None)


def reconstruction(model, images):
    return Mean(F.mse_loss(model.decoder(model.encoder(images)), images, reduction="sum"), images.numel())


def classification(model, batch):
    codes, labels = batch
    return Mean(F.cross_entropy(model.head(codes), labels, reduction="sum"), len(labels))


def accuracy(model, batch):
    codes, labels = batch
    return {"accuracy": Mean((model.head(codes).argmax(dim=1) == labels).sum(), len(labels))}


def encoded(model):
    """Called when the second stage begins, and with those same weights on every resume."""
    codes = model.encoder(pixels.to(model.encoder[0].weight.device)).float().cpu()
    rows, held_out = (TensorDataset(codes[part], digits[part]) for part in (train, val))
    return Task(rows, classification, val=held_out, score=accuracy)


torch.manual_seed(0)
model = nn.ModuleDict(
    {
        "encoder": nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 16)),
        "decoder": nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 64)),
        "head": nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 10)),
    }
)
images = Task(pixels[train], reconstruction, val=pixels[val])
stages = [
    Stage("compress", images, epochs=20, optim=Optim(lr=3e-3), trains=["encoder", "decoder"]),
    Stage(
        "classify",
        encoded,
        epochs=30,
        optim=Optim(lr=1e-2),
        trains="head",
        select=Select("accuracy", patience=8),
    ),
]
result = stoker.fit(model, stages, "runs/two-stages", on_event=stoker.Progress())
print(result.metrics)
