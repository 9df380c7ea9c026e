"""One task of a trained model: from examples to scores and decisions."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from stoker.engine.public import Device
from stoker.errors import StokerError
from stoker.inputs.chunks import in_chunks
from stoker.recipes.decide.data.batches import Batch, Rows, as_array
from stoker.recipes.decide.data.features import featurize
from stoker.recipes.decide.data.lexicon import Lexicon
from stoker.recipes.decide.data.schema import Example, Schema
from stoker.recipes.decide.evaluation.metrics import Answers
from stoker.recipes.decide.model.calibration import Scores
from stoker.recipes.decide.model.network import Decider
from stoker.recipes.decide.model.policy import Decisions, Policy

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
        return bool(example.question) and not self.schema.rows_ask

    def decide(self, examples: Sequence[Example], max_error: float | None = None) -> Decisions:
        return self.decide_scored(examples, self.score(examples)[0], max_error)

    def decide_scored(
        self, examples: Sequence[Example], scores: Scores, max_error: float | None
    ) -> Decisions:
        decided = self.policy.decide(scores, max_error)
        # Validation says nothing of a question that training never asked.
        bounded = (max_error or self.policy.max_error) is not None
        blind = np.array(
            [e.is_blank or bool(e.lacks) or (bounded and self.is_unseen_question(e)) for e in examples]
        )
        return dataclasses.replace(decided, abstain=decided.abstain | blind)

    def score(self, examples: Sequence[Example]) -> tuple[Scores, Answers]:
        chunks = in_chunks(examples, ROWS_AT_ONCE)
        return self._score(self._rows(chunk).batch(range(len(chunk))) for chunk in chunks)

    def score_encoded(self, rows: Rows) -> tuple[Scores, Answers]:
        """Rows that have their texts' vectors already."""
        return self._score(map(rows.batch, in_chunks(range(len(rows)), ROWS_AT_ONCE)))

    def _rows(self, examples: Sequence[Example]) -> Rows:
        schema, places = self.schema, dict[str, int]()
        rows = Rows(featurize(schema, self.model.lexicons.get(self.task, _NO_LEXICON), examples), schema)
        if not schema.text:
            return rows
        owners = [places.setdefault(text, len(places)) for e in examples for text in e.texts(schema)]
        vectors = self.model.encode(list(places)).cpu().numpy()
        return dataclasses.replace(rows, vectors=vectors, vector_rows=np.array(owners))

    @torch.inference_mode()
    def _score(self, batches: Iterable[Batch]) -> tuple[Scores, Answers]:
        parts = []
        for batch in batches:
            placed = self.device.move(batch)
            scores = self.model(self.task, placed), self.model.lexical(self.task, placed)
            parts.append([*scores, batch.offered, batch.shares, batch.acceptable, batch.any_of])
        own, lexical, offered, shares, acceptable, any_of = map(_stacked, zip(*parts, strict=True))
        if not np.isfinite(own).all():
            raise StokerError("The model gives scores that are not finite. Train it again at a lower rate.")
        return Scores(self.schema, own, lexical, offered), Answers(shares, acceptable, any_of)


def _stacked(tensors: Sequence[Any]) -> Any:
    """As one array, though the chunks differ in their number of columns."""
    if tensors[0] is None:
        return None
    if len(tensors) > 1 and tensors[0].ndim == 2:
        width = max(tensor.shape[1] for tensor in tensors)
        tensors = [F.pad(tensor, (0, width - tensor.shape[1])) for tensor in tensors]
    return as_array(torch.cat(list(tensors)))
