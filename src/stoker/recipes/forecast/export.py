"""Each asset's own distributions as an ONNX graph."""

import dataclasses
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from stoker.recipes.forecast import features, portable
from stoker.recipes.forecast.config import Format
from stoker.recipes.forecast.model import LEVELS, Marginals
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
and so Stoker."""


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
    write_json(out / "model.json", {"horizon": setup.horizon, "market": setup.market, "levels": LEVELS})
    copy_inputs_package(out, portable, features)
    prices = np.exp(np.random.default_rng(0).standard_t(4, (400, 7)).cumsum(axis=0) / 100)
    prices[:360, 0] = prices[390, 1] = np.nan
    plain = Predictor(model.eval(), dataclasses.replace(setup, format=Format()))
    lines = plain.predict(prices, head="quantile", samples=200)
    own = [[line["mu"], line["scale"], line["nu"], *line["quantiles"].values()] for line in lines]
    run = write_graph(_Graph(model.marginals), portable.build(prices[:, :2], out), {}, out / "model.onnx")
    found = np.dstack(list(run(portable.build(prices, out)).values()))
    return Exported(_USAGE, difference(found.reshape(len(own), -1), own))
