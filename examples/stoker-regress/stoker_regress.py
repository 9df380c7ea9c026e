"""Predicts a number from a table's numeric columns, and is scored against the training median."""

from dataclasses import dataclass

import numpy as np
import torch

import stoker
from stoker.kit import public as kit


@dataclass(frozen=True)
class Config(kit.NumberReading, kit.TrainConfig):
    label: str = "label"
    """The column to predict."""
    ignore: tuple[str, ...] = ()
    """Numeric columns that are no inputs, such as an id."""


@dataclass(frozen=True)
class Setup:
    inputs: list[str]
    label: str


class Regressor(torch.nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.setup, width = setup, len(setup.inputs)
        self.mlp = torch.nn.Sequential(torch.nn.Linear(width, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
        self.register_buffer("mean", torch.zeros(width + 1))  # the label's is last
        self.register_buffer("std", torch.ones(width + 1))

    def forward(self, x):
        x = ((x - self.mean[:-1]) / self.std[:-1]).nan_to_num()  # a blank cell counts as the mean
        return self.mlp(x)[:, 0].float() * self.std[-1] + self.mean[-1]

    @torch.no_grad()
    def predict(self, rows):
        return self(torch.as_tensor(rows, dtype=torch.float32, device=self.mean.device)).cpu().numpy()


def loss(model, rows):
    return stoker.Mean((model(rows[:, :-1]) - rows[:, -1]).abs().sum() / model.std[-1], len(rows))


def train(config, launch):
    setup = Setup(kit.numeric_columns(launch.data, config, [config.label, *config.ignore]), config.label)
    launch.say(f"Inputs: {', '.join(setup.inputs)}")
    files = {
        name: kit.read_numbers(path, setup.inputs, config, launch.say, label=setup.label)
        for name, path in config.split_paths(launch.data).items()
    }
    keys = {name: [kit.key_of(repr(x)) for x in rows[:, :-1].tolist()] for name, rows in files.items()}
    splits = kit.split_by_keys(keys, launch.ancestors(config), launch.say)
    data, final = splits.select(files), "test" if config.test else "val"
    torch.manual_seed(config.seed)
    model = Regressor(setup)
    rows = torch.from_numpy(data["train"]).double()
    model.mean[:] = (mean := rows.nanmean(0).nan_to_num())
    model.std[:] = (std := (rows - mean).square().nanmean(0).sqrt()).where(std > 0, 1)
    if parent := launch.parent(config):
        if (theirs := kit.read_setup(parent.require_model(), Setup)) != setup:
            raise stoker.InputError(f"--init needs the same columns: {theirs.label} from {theirs.inputs}.")
        model.load_state_dict(parent.weights())

    def finish(model, folder):
        kit.write_setup(folder, launch.recipe, setup)
        x, y = data[final][:, :-1], data[final][:, -1]
        errors, baseline = abs(model.predict(x) - y), abs(np.median(data["train"][:, -1]) - y)
        gains = (baseline - errors) / model.std[-1].item()
        [interval] = kit.bootstrap(lambda rows: [gains[rows].mean()], len(gains))
        verdict = kit.Verdict.of_gain(gains.mean(), interval, "the median", "standard deviations in MAE")
        baselines = {"median": {"mae": baseline.mean()}}
        return kit.Summary({"mae": errors.mean()}, kit.ScoredOn(final, len(y)), baselines, verdict)

    task = stoker.Task(torch.from_numpy(data["train"]), loss, val=torch.from_numpy(data["val"]))
    stage = stoker.Stage("main", task, config.stage_steps(2000), 64, stoker.Optim(lr=0.01), select="loss")
    return launch.fit(model, [stage], config, finish, {"files": kit.digest_of(files)}, splits.trained)


def load(folder, device):
    model = kit.rebuilt(folder, lambda: Regressor(kit.read_setup(folder, Setup)))
    return model.to(stoker.Device.of(stoker.Runtime(device=device)).where).eval()


def predict(model, path, out, options, say):
    rows = kit.read_numbers(path, model.setup.inputs, options, say)
    values = np.where(np.isnan(rows).all(axis=1), np.nan, model.predict(rows)).tolist()
    return kit.written(({"row": n, "prediction": value} for n, value in enumerate(values, 1)), out)


PREDICT = kit.Predict(kit.NumberReading, predict)
SPEC = kit.RecipeSpec(about="a number from a table", config=Config, train=train, load=load, predict=PREDICT)
