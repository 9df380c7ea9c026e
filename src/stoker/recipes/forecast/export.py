"""Each asset's own distributions as an ONNX graph."""

import dataclasses
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from stoker.recipes.forecast.config import Format, Predicting
from stoker.recipes.forecast.data import features, jumps, portable
from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.data.prices.times import in_words
from stoker.recipes.forecast.data.seen import Seen
from stoker.recipes.forecast.model.network import LEVELS, Marginals
from stoker.recipes.forecast.predict import Predictor, load_model
from stoker.runs.files import write_json
from stoker.runs.model_folder import ModelFolder
from stoker.shipping.graphs import Exported, copy_inputs_package, difference, write_graph

_USAGE = """```python
import numpy as np
import onnxruntime

import inputs  # in this folder

prices = 100 * np.exp(np.random.normal(0, 0.01, (1000, 6)).cumsum(axis=0))  # [row, asset], the oldest first
mu, scale, nu, quantiles = onnxruntime.InferenceSession("model.onnx").run(None, inputs.build(prices))
```

`mu`, `scale` and `nu` are [asset, step]: the Student-t of each step's percent log return. `quantiles` adds an
axis for the levels in `model.json`, and is the quantile head's. Joint paths and portfolios need the copula,
and so Stoker.

Give the whole history, with NaN for a gap.{step} `inputs.build` raises `ValueError` where it has no answer:
for a price of 0 or less, a history that is too short or lacks its last price, and a move that may be a split,
which `jumps="splits"` or `jumps="real"` settles."""


class _Graph(nn.Module):
    def __init__(self, marginals: Marginals) -> None:
        super().__init__()
        self.marginals = marginals

    def forward(self, window: Tensor, state: Tensor, seasons: Tensor, unit: Tensor) -> dict[str, Tensor]:
        found, unit = self.marginals(window, state, seasons), unit[:, None]
        sized = {"mu": unit * found.mu, "scale": unit * found.scale}
        return sized | {"nu": found.nu, "quantiles": unit[..., None] * found.quantiles}


def to_onnx(folder: ModelFolder, out: Path) -> Exported:
    model, setup = load_model(folder)
    facts = {"horizon": setup.horizon, "market": setup.market, "step_seconds": setup.step_seconds}
    write_json(out / "model.json", facts | {"levels": LEVELS})
    copy_inputs_package(out, portable, features, jumps)
    plain = Predictor(model.eval(), dataclasses.replace(setup, format=Format()), Seen())
    histories = _histories()
    run = write_graph(_Graph(model.marginals), portable.build(histories[0], out), {}, out / "model.onnx")
    found, own = [], []
    for prices in histories:
        options = Predicting(head="quantile", samples=200, jumps="splits")
        lines = plain._lines(prices, options, lambda note: None)
        own += [[line["mu"], line["scale"], line["nu"], *line["quantiles"].values()] for line in lines]
        outputs = np.dstack(list(run(portable.build(prices, out, "splits")).values()))
        found += list(outputs.reshape(-1, outputs.shape[-1]))
    step = (
        f" The model was trained on a row every {in_words(setup.step_seconds)}." if setup.step_seconds else ""
    )
    return Exported(_USAGE.format(step=step), difference(np.array(found), own))


def _histories() -> list[Floats]:
    """Test inputs: the shortest valid history, a long one, and one with gaps, a split and stale prices."""
    prices = 50 * np.exp(np.random.default_rng(0).standard_t(4, (3000, 7)).cumsum(axis=0) / 100)
    awkward = prices[:400].copy()
    awkward[:360, 0] = awkward[398, 1] = awkward[380] = awkward[100:300, 2] = np.nan
    awkward[350:, 3] /= 2
    awkward[370, 4] *= 100
    awkward[340:390, 5] = awkward[340, 5]
    return [prices[: features.LEAST_HISTORY + 1, :2], prices[:, 0], awkward]
