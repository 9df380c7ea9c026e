"""`distill`: a tiny ALBERT encoder, from raw text and a large teacher."""

from typing import TYPE_CHECKING

from stoker.kit.spec import Demo, Evaluate, LazyModule, Predict, RecipeSpec
from stoker.recipes.distill.config import PRESETS, Config, Evaluating, Predicting

if TYPE_CHECKING:
    from stoker.recipes.distill import demo as _demo
    from stoker.recipes.distill import export as _export
    from stoker.recipes.distill import predict as _predict
    from stoker.recipes.distill import serving as _serving
    from stoker.recipes.distill import train as _train
else:
    _demo, _export, _predict, _serving, _train = (
        LazyModule("distill", name) for name in ("demo", "export", "predict", "serving", "train")
    )

SPEC = RecipeSpec(
    about="a tiny ALBERT encoder, from raw text and a large teacher",
    reads_urls=True,
    config=Config,
    train=_train.train,
    load=_predict.load,
    predict=Predict(Predicting, _predict.predict_file),
    evaluate=Evaluate(Evaluating, _predict.evaluate_file),
    serve=_serving.service,
    demo=Demo(
        "distilling on Python's docstrings, from a stand-in teacher whose word vectors come from them too",
        _demo.write_demo,
    ),
    teacher_run=Config.teacher_run,
    presets=PRESETS,
    exports={"onnx": _export.to_onnx, "hf": _export.to_hf},
    hf_pipeline="feature-extraction",
)
