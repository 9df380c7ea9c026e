"""`decide`: calibrated probabilities over choices, from a table of texts or records."""

from typing import TYPE_CHECKING

from stoker.kit.spec import Demo, Evaluate, LazyModule, Predict, RecipeSpec, Teaching
from stoker.recipes.decide.config import PRESETS, Config, Evaluating, Predicting

if TYPE_CHECKING:
    from stoker.recipes.decide import demo as _demo
    from stoker.recipes.decide import export as _export
    from stoker.recipes.decide import predict as _predict
    from stoker.recipes.decide import serving as _serving
    from stoker.recipes.decide import teaching as _teaching
    from stoker.recipes.decide import train as _train
    from stoker.recipes.decide.audit import ranking as _audit
    from stoker.recipes.decide.data import tasks as _tasks
    from stoker.recipes.decide.evaluation import evaluate as _evaluate
else:
    _demo, _export, _predict, _serving, _train = (
        LazyModule("decide", name) for name in ("demo", "export", "predict", "serving", "train")
    )
    _evaluate = LazyModule("decide", "evaluation.evaluate")
    _audit, _tasks = LazyModule("decide", "audit.ranking"), LazyModule("decide", "data.tasks")
    _teaching = LazyModule("decide", "teaching")

SPEC = RecipeSpec(
    about="calibrated probabilities over choices, from a table of texts or records",
    config=Config,
    train=_train.train,
    load=_predict.load,
    predict=Predict(Predicting, _predict.predict_file),
    evaluate=Evaluate(Evaluating, _evaluate.evaluate_file),
    audit=_audit.audit,
    files_named_by=_tasks.files_named_by,
    serve=_serving.service,
    demo=Demo(
        "one model that plays tic-tac-toe, reads handwritten digits and tells wines apart by their "
        "chemistry. The last two ship with scikit-learn",
        _demo.write_demo,
    ),
    teaching=Teaching(_teaching.student, _teaching.texts),
    presets=PRESETS,
    exports={"onnx": _export.to_onnx},
    check_before_push=_export.refuse_cells,
)
