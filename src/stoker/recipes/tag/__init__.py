"""`tag`: scored spans, from the links of articles or from span-labelled text."""

from typing import TYPE_CHECKING

from stoker.kit.spec import Demo, Evaluate, LazyModule, Predict, RecipeSpec, Teaching
from stoker.recipes.tag.config import PRESETS, Config, Evaluating, Predicting

if TYPE_CHECKING:
    from stoker.recipes.tag import audit as _audit
    from stoker.recipes.tag import demo as _demo
    from stoker.recipes.tag import export as _export
    from stoker.recipes.tag import predict as _predict
    from stoker.recipes.tag import serving as _serving
    from stoker.recipes.tag import teaching as _teaching
    from stoker.recipes.tag import train as _train
else:
    _audit, _demo, _export, _predict, _serving, _train = (
        LazyModule("tag", name) for name in ("audit", "demo", "export", "predict", "serving", "train")
    )
    _teaching = LazyModule("tag", "teaching")

SPEC = RecipeSpec(
    about="scored spans, from the links of articles or from span-labelled text",
    config=Config,
    train=_train.train,
    load=_predict.load,
    predict=Predict(Predicting, _predict.predict_file),
    evaluate=Evaluate(Evaluating, _predict.evaluate_file),
    audit=_audit.audit,
    serve=_serving.service,
    demo=Demo(
        "finding the links in the READMEs of the installed Python packages, with a small untrained encoder",
        _demo.write_demo,
    ),
    teaching=Teaching(_teaching.student, _teaching.texts),
    presets=PRESETS,
    exports={"onnx": _export.to_onnx, "hf": _export.to_hf},
    never_pushed=("targets.json", "targets.safetensors"),
    hf_pipeline="token-classification",
)
