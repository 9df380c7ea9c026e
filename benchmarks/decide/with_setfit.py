"""SetFit on a training file, scored on further files: `python -m benchmarks.decide.with_setfit TRAIN TEST`.

It prints a list of accuracies, as JSON. All settings but the length are the library's defaults. Its default
length, every pair of rows with different labels twice over, is 36,000 steps for 770 rows.
"""

import json
import sys
import tempfile
from pathlib import Path

import datasets
import numpy as np
import setfit

from benchmarks.decide.files import read
from benchmarks.decide.rivals import ENCODER

MAX_STEPS = 500


def main(train: Path, *tests: Path) -> None:
    model = setfit.SetFitModel.from_pretrained(ENCODER)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = setfit.TrainingArguments(
            scratch, max_steps=MAX_STEPS, save_strategy="no", report_to="none"
        )
        setfit.Trainer(model, arguments, train_dataset=datasets.Dataset.from_list(read(train))).train()
    accuracies = []
    for rows in map(read, tests):
        predicted = np.array(model.predict([row["text"] for row in rows]))
        accuracies.append(float(np.mean(predicted == [row["label"] for row in rows])))
    print(json.dumps(accuracies))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
