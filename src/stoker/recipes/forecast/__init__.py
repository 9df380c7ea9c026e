"""`forecast`: distributions and joint paths of returns, from price histories."""

from typing import TYPE_CHECKING

from stoker.kit.spec import Backtest, Demo, Evaluate, LazyModule, Predict, RecipeSpec
from stoker.recipes.forecast.config import Backtesting, Config, Evaluating, Predicting

if TYPE_CHECKING:
    from stoker.recipes.forecast import backtest as _backtest
    from stoker.recipes.forecast import demo as _demo
    from stoker.recipes.forecast import export as _export
    from stoker.recipes.forecast import predict as _predict
    from stoker.recipes.forecast import serving as _serving
    from stoker.recipes.forecast import train as _train
else:
    _backtest, _demo, _export, _predict, _serving, _train = (
        LazyModule("forecast", name) for name in ("backtest", "demo", "export", "predict", "serving", "train")
    )

SPEC = RecipeSpec(
    about="distributions and joint paths of returns, from price histories",
    config=Config,
    train=_train.train,
    load=_predict.load,
    predict=Predict(Predicting, _predict.predict_file),
    evaluate=Evaluate(Evaluating, _predict.evaluate_file),
    serve=_serving.service,
    backtest=Backtest(Backtesting, _backtest.settings),
    demo=Demo(
        "ten-day return distributions of the S&P 500 and NASDAQ indices, from the data in the arch package",
        _demo.write_demo,
    ),
    exports={"onnx": _export.to_onnx},
)
