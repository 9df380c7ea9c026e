"""Your own model. Stop it with Ctrl-C, or kill it, and run it again: it goes on where it was."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import stoker
from stoker import Mean, Optim, Stage, Task


def loss(model, batch):
    x, y = batch
    return Mean(F.cross_entropy(model(x), y, reduction="sum"), len(y))


rows = [(torch.tensor(x / 16).float(), y) for x, y in zip(*load_digits(return_X_y=True), strict=True)]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
task = Task(rows[:1500], loss, val=rows[1500:])
stage = Stage("main", task, epochs=30, batch_size=64, optim=Optim(lr=3e-3), select="loss")
result = stoker.fit(model, [stage], "runs/mine", on_event=stoker.Progress())
print(result.metrics)
