"""`music`: new multitrack songs, from MIDI files."""

from typing import TYPE_CHECKING

from stoker.kit.spec import Demo, Evaluate, Generate, LazyModule, Predict, RecipeSpec
from stoker.recipes.music.config import PRESETS, Config, Evaluating, GeneratingFile, Predicting

if TYPE_CHECKING:
    from stoker.recipes.music import demo as _demo
    from stoker.recipes.music import predict as _predict
    from stoker.recipes.music import train as _train
else:
    _demo, _predict, _train = (LazyModule("music", name) for name in ("demo", "predict", "train"))

SPEC = RecipeSpec(
    about="new multitrack songs, from MIDI files",
    config=Config,
    train=_train.train,
    load=_predict.load,
    predict=Predict(Predicting, _predict.predict_file),
    evaluate=Evaluate(Evaluating, _predict.evaluate_file),
    generate=Generate(GeneratingFile, _predict.generate_file),
    demo=Demo(
        "writing chorales after 120 of Bach's, which ship with music21",
        _demo.write_demo,
        "generate {run} --prompt {file} --bars 8 --out longer.mid",
    ),
    presets=PRESETS,
)
