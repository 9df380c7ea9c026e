"""One task of a trained model: from examples to scores and decisions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stoker.engine.public import Device
from stoker.errors import StokerError
from stoker.recipes.decide.batches import Rows
from stoker.recipes.decide.calibration import Scores
from stoker.recipes.decide.examples import in_chunks
from stoker.recipes.decide.features import featurize
from stoker.recipes.decide.lexicon import Lexicon
from stoker.recipes.decide.metrics import Answers
from stoker.recipes.decide.model import Decider
from stoker.recipes.decide.policy import Decisions, Policy
from stoker.recipes.decide.schema import Example, Schema

ROWS_AT_ONCE = 512
_NO_LEXICON = Lexicon(np.empty(0, np.int64), np.empty(0, np.float32))


@dataclasses.dataclass(frozen=True)
class Judge:
    model: Decider
    task: str
    policy: Policy
    device: Device

    @property
    def schema(self) -> Schema:
        return self.model.schemas[self.task]

    def names(self, example: Example) -> list[str]:
        """Of the row's columns."""
        return [*self.schema.places, *example.new_choices(self.schema)]

    def is_unseen_question(self, example: Example) -> bool:
        return bool(example.question) and self.schema.question_column != "trained"

    def decide(self, examples: Sequence[Example], max_error: float | None = None) -> Decisions:
        return self.decide_scored(examples, self.score(examples)[0], max_error)

    def decide_scored(
        self, examples: Sequence[Example], scores: Scores, max_error: float | None
    ) -> Decisions:
        decided = self.policy.decide(scores, max_error)
        # Validation says nothing of a question that training never asked.
        bounded = (max_error or self.policy.max_error) is not None
        blind = np.array([e.is_blank or (bounded and self.is_unseen_question(e)) for e in examples])
        return dataclasses.replace(decided, abstain=decided.abstain | blind)

    def score(self, examples: Sequence[Example]) -> tuple[Scores, Answers]:
        parts = [self._score(chunk) for chunk in in_chunks(examples, ROWS_AT_ONCE)]
        own, lexical, offered, shares, acceptable, any_of = map(_stacked, zip(*parts, strict=True))
        if not np.isfinite(own).all():
            raise StokerError("The model gives scores that are not finite. Train it again at a lower rate.")
        return Scores(self.schema, own, lexical, offered), Answers(shares, acceptable, any_of)

    @torch.inference_mode()
    def _score(self, examples: Sequence[Example]) -> tuple[Any, ...]:
        model, schema = self.model, self.schema
        rows = Rows(featurize(schema, model.lexicons.get(self.task, _NO_LEXICON), examples), schema)
        if schema.text:
            places = dict[str, int]()
            owners = [places.setdefault(text, len(places)) for e in examples for text in e.texts(schema)]
            vectors = model.encode(list(places)).cpu().numpy()
            rows = dataclasses.replace(rows, vectors=vectors, vector_rows=np.array(owners))
        batch = rows.batch(range(len(examples)))
        placed = self.device.place(batch)
        own, lexical = (
            None if scores is None else scores.cpu().double().numpy()
            for scores in (model(self.task, placed), model.lexical(self.task, placed))
        )
        answers = batch.shares.double(), batch.acceptable, batch.any_of
        return own, lexical, batch.offered.numpy(), *(tensor.numpy() for tensor in answers)


def _stacked(arrays: Sequence[Any]) -> Any:
    """Chunks differ in their number of columns."""
    if arrays[0] is None:
        return None
    if len(arrays) == 1 or arrays[0].ndim == 1:
        return np.concatenate(arrays)
    width = max(array.shape[1] for array in arrays)
    return np.concatenate([np.pad(array, ((0, 0), (0, width - array.shape[1]))) for array in arrays])
