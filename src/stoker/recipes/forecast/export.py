"""Each asset's own distributions as an ONNX graph."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas
from torch import Tensor, nn

from stoker.recipes.forecast.config import Format, Predicting
from stoker.recipes.forecast.data import conformal, extras, features, jumps, portable
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.data.prices.times import in_words
from stoker.recipes.forecast.data.seen import Seen
from stoker.recipes.forecast.model.network import Marginals
from stoker.recipes.forecast.predict import Predictor, load_model
from stoker.runs.files import write_json
from stoker.runs.model_folder import ModelFolder
from stoker.shipping.graphs import Exported, copy_inputs_package, difference, write_graph

_USAGE = """```python
import numpy as np
import onnxruntime

import inputs  # in this folder

prices = 100 * np.exp(np.random.normal(0, 0.01, (1000, 6)).cumsum(axis=0))  # [row, asset], the oldest first
columns = {{name: np.random.normal(size=1000) for name in {covariates}}}  # the model's covariates
session = onnxruntime.InferenceSession("model.onnx")
quantiles = inputs.quantiles(session, prices, columns=columns)
mu, scale, nu, *more = session.run(None, inputs.build(prices, columns=columns))
```

`quantiles` is [asset, step, level], for the `levels` in `model.json`. These are the quantiles of
`stoker predict`, in percent log returns. `mu`, `scale` and `nu` are [asset, step]: the Student-t of each
step's return. The graph goes on with the quantile head's `quantiles`, at the `head_levels`{skew}.
Joint paths and portfolios need the copula, and so Stoker.

Give the whole history, with NaN for a gap.{step} `columns` may also hold the bars' "open", "high", "low",
"close" and "volume", each in the shape of `prices`. Both functions raise `ValueError` where they have no
answer: for a price of 0 or less, a history that is too short or lacks its last price, and a move that may be
a split, which `jumps="splits"` or `jumps="real"` settles."""


class _Graph(nn.Module):
    def __init__(self, marginals: Marginals) -> None:
        super().__init__()
        self.marginals = marginals

    def forward(self, window: Tensor, state: Tensor, seasons: Tensor, unit: Tensor) -> dict[str, Tensor]:
        found, unit = self.marginals(window, state, seasons), unit[:, None]
        outputs = {"mu": unit * found.mu, "scale": unit * found.scale}
        outputs |= {"nu": found.nu, "quantiles": unit[..., None] * found.quantiles}
        return outputs if self.marginals.skew is None else outputs | {"skew": found.skew}


def to_onnx(folder: ModelFolder, out: Path) -> Exported:
    import onnxruntime

    model, setup = load_model(folder)
    facts = {
        name: getattr(setup, name) for name in ("horizon", "market", "step_seconds", "skewed", "covariates")
    }
    write_json(
        out / "model.json", facts | {"levels": sorted({*setup.quantiles}) or LEVELS, "head_levels": LEVELS}
    )
    copy_inputs_package(out, portable, features, extras, jumps, conformal)
    plain = Predictor(model.eval(), dataclasses.replace(setup, format=Format()), Seen())
    histories, chance = _histories(), np.random.default_rng(0)
    covariates = [
        {name: chance.normal(size=len(prices)) for name in setup.covariates} for prices in histories
    ]
    example = portable.build(histories[0], out, columns=covariates[0])
    run = write_graph(_Graph(model.marginals), example, {}, out / "model.onnx")
    session, found, own = (
        onnxruntime.InferenceSession(out / "model.onnx", providers=["CPUExecutionProvider"]),
        [],
        [],
    )
    for prices, columns in zip(histories, covariates, strict=True):
        frame, usual = pandas.DataFrame(prices).assign(**columns), Predicting(samples=200, jumps="splits")
        for options in (usual, dataclasses.replace(usual, head="quantile", quantiles=LEVELS)):
            lines = [*plain._lines(frame, options, lambda note: None)]
            own += [value for line in lines for value in line["quantiles"].values()]
        own += [line[name] for name in ("mu", "scale", "nu") for line in lines]
        outputs = run(portable.build(prices, out, "splits", columns))
        found += [portable.quantiles(session, prices, out, "splits", columns)]
        found += [outputs[name] for name in ("quantiles", "mu", "scale", "nu")]
    step = (
        f" The model was trained on a row every {in_words(setup.step_seconds)}." if setup.step_seconds else ""
    )
    usage = _USAGE.format(
        step=step, covariates=list(setup.covariates), skew=", and the `skew`" * setup.skewed
    )
    return Exported(usage, difference(np.concatenate([*map(np.ravel, found)]), own))


def _histories() -> list[Floats]:
    """Test inputs: the shortest valid history, a long one, and one with gaps, a split and stale prices."""
    prices = 50 * np.exp(np.random.default_rng(0).standard_t(4, (1200, 7)).cumsum(axis=0) / 100)
    awkward = prices[:400].copy()
    awkward[:360, 0] = awkward[398, 1] = awkward[380] = awkward[100:300, 2] = np.nan
    awkward[350:, 3] /= 2
    awkward[370, 4] *= 100
    awkward[340:390, 5] = awkward[340, 5]
    return [prices[: features.LEAST_HISTORY + 1, :2], prices[:, 0], awkward]
