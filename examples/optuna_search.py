"""A search over several settings with Optuna, which prunes poor runs at their evaluations."""

import optuna
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import stoker
from stoker import Mean, Optim, Stage, Task

x, y = map(torch.tensor, load_digits(return_X_y=True))
parts = [
    torch.utils.data.TensorDataset(x[part].float() / 16, y[part]) for part in (slice(1500), slice(1500, None))
]


def loss(model, batch):
    return Mean(F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))


def objective(trial):
    def report(event):
        if event["event"] == "eval":
            trial.report(event["metrics"]["loss"], event["step"])
            if trial.should_prune():
                raise optuna.TrialPruned("pruned by Optuna")

    torch.manual_seed(0)
    width = trial.suggest_int("width", 16, 256, log=True)
    model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
    optim = Optim(
        trial.suggest_float("lr", 1e-4, 1e-1, log=True), weight_decay=trial.suggest_float("decay", 0, 0.3)
    )
    stage = Stage("main", Task(parts[0], loss, val=parts[1]), steps=100, batch_size=64, optim=optim)
    return stoker.fit(model, [stage], f"runs/search/{trial.number}", on_event=report).metrics["loss"]


study = optuna.create_study(
    storage="sqlite:///search.db",  # so that running the script again adds trials
    study_name="digits",
    load_if_exists=True,
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
)
study.optimize(objective, n_trials=12)
print(study.best_params, study.best_value, f"runs/search/{study.best_trial.number}")
