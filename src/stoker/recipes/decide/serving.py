"""A `decide` model behind `stoker serve`."""

from dataclasses import dataclass
from typing import Any

from stoker.errors import InputError
from stoker.kit.spec import Service
from stoker.recipes.decide.config import check_coverage, check_max_error
from stoker.recipes.decide.jev.answerer import JevAnswerer
from stoker.recipes.decide.jev.states import batch_key, reads_numbers
from stoker.recipes.decide.predict import Predictor

# Each row gets a copy of the question and the choices.
_MOST_SHARED_CHARACTERS = 20_000_000


@dataclass(frozen=True)
class Options:
    choices: list[str] | dict[str, str | None] | None = None
    """The choices of rows without their own, perhaps with descriptions. By default, those of training."""
    question: str | None = None
    """The question of rows without their own."""
    task: str | None = None
    """In a multi-task model: the task of rows that name none."""
    max_error: float | None = None
    """Abstain as needed to keep the error rate of the remaining answers below this, such as 0.02."""
    coverage: float | None = None
    """Also give a set of choices, which holds the answer in this fraction of rows, such as 0.95."""

    def __post_init__(self) -> None:
        check_max_error(self.max_error)
        check_coverage(self.coverage)


def service(predictor: Predictor) -> Service:
    def predict(rows: list[Any], **options: Any) -> list[dict[str, Any]]:
        if len(rows) * len(repr(options)) > _MOST_SHARED_CHARACTERS:
            raise InputError("That question and those choices are too long for so many rows. Send fewer.")
        return predictor.predict(rows, **options)

    numeric = reads_numbers(task.schema for task in predictor._setup.tasks.values())
    return Service(
        predict,
        str | dict[str, Any] | list[Any] | float | None,
        Options,
        lambda rows: None if (key := batch_key(rows, numeric)) is None else (key, rows),
        answerer=JevAnswerer(predictor),
    )
