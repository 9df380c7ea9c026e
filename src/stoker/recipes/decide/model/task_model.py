"""One task of a trained model: from examples to logits and decisions."""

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
from stoker.recipes.decide.data.examples import is_trained_question
from stoker.recipes.decide.data.features import featurize
from stoker.recipes.decide.data.lexicon import Lexicon
from stoker.recipes.decide.data.schema import Example, Schema
from stoker.recipes.decide.evaluation.metrics import Answers
from stoker.recipes.decide.model.calibration import Logits
from stoker.recipes.decide.model.network import Decider
from stoker.recipes.decide.model.policy import Decisions, Policy
from stoker.recipes.decide.model.trees import Trees
from stoker.recipes.decide.model.unseen.alignment import Alignment
from stoker.recipes.decide.model.unseen.encodings import Encodings
from stoker.recipes.decide.model.unseen.prototypes import Prototypes

ROWS_AT_ONCE = 512
_NO_LEXICON = Lexicon(np.empty(0, np.int64), np.empty(0, np.float32))


@dataclasses.dataclass(frozen=True)
class TaskModel:
    encodings: Encodings
    task: str
    policy: Policy
    device: Device
    trees: Trees | None = None
    matcher: Prototypes | Alignment | None = None
    """It judges new choices or new questions, in place of the network."""

    @property
    def model(self) -> Decider:
        return self.encodings.model

    @property
    def schema(self) -> Schema:
        return self.model.schemas[self.task]

    def names(self, example: Example) -> list[str]:
        """The choice that each of the row's logits stands for."""
        return [*self.schema.label_ids, *example.new_choices(self.schema)]

    @property
    def takes_any_question(self) -> bool:
        """Whether a new question is like the validation rows', so that their calibration holds for it."""
        return self.schema.joins_question and self.policy.validates_new_questions

    def is_unseen_question(self, example: Example) -> bool:
        return not self.takes_any_question and not is_trained_question(example.question, self.schema)

    def can_answer(self, example: Example) -> bool:
        return not (example.is_blank or example.lacks) and self.understands_question(example)

    def understands_question(self, example: Example) -> bool:
        if not self.is_unseen_question(example):
            return True
        reads_it = self.schema.asks_apart and isinstance(self.matcher, Alignment) and self.matcher
        return bool(reads_it and reads_it.can_answer(example.question, self.encodings))

    def decide(self, examples: Sequence[Example]) -> Decisions:
        return self.decide_from_logits(examples, self.logits(examples)[0])

    def decide_from_logits(self, examples: Sequence[Example], logits: Logits) -> Decisions:
        decided, unanswerable = self.policy.decide(logits), ~np.array([*map(self.can_answer, examples)])
        sets = decided.sets | (decided.offered & unanswerable[:, None])
        return dataclasses.replace(decided, abstain=decided.abstain | unanswerable, sets=sets)

    def logits(self, examples: Sequence[Example], encoded: Rows | None = None) -> tuple[Logits, Answers]:
        """`encoded` has the same rows, if their texts are already embedded."""
        schema = self.schema
        is_new = self.is_unseen_question if schema.asks_apart else lambda e: bool(e.new_choices(schema))
        rows = np.flatnonzero([*map(is_new, examples)] if self.matcher or schema.asks_apart else [])
        chunks = in_chunks((examples[row] for row in rows.tolist()), ROWS_AT_ONCE)
        matched = [self.matcher.predict(schema, chunk, self.encodings) for chunk in chunks if self.matcher]
        if encoded is None:
            batches = (self.rows(own).batch(range(len(own))) for own in in_chunks(examples, ROWS_AT_ONCE))
        else:
            batches = (encoded.batch(own) for own in in_chunks(range(len(encoded)), ROWS_AT_ONCE))
        logits, answers = self._forward(batches)
        if schema.asks_apart:
            logits = dataclasses.replace(logits, new_question=np.isin(np.arange(len(examples)), rows))
        if matched:
            logits = logits.with_matched(rows, _stacked([*map(torch.from_numpy, matched)]))
        return logits, answers

    def rows(self, examples: Sequence[Example]) -> Rows:
        schema, indices = self.schema, dict[str, int]()
        rows = Rows(featurize(schema, self.model.lexicons.get(self.task, _NO_LEXICON), examples), schema)
        if not schema.text:
            return rows
        owners = [indices.setdefault(text, len(indices)) for e in examples for text in e.texts(schema)]
        vectors = self.encodings.vectors(list(indices))
        return dataclasses.replace(rows, vectors=vectors, vector_rows=np.array(owners))

    @torch.inference_mode()
    def _forward(self, batches: Iterable[Batch]) -> tuple[Logits, Answers]:
        parts = []
        for batch in batches:
            on_device = self.device.move(batch)
            own, lexical = self.model(self.task, on_device), self.model.lexical(self.task, on_device)
            trees = self.trees and self.trees(batch.numbers, batch.categories, batch.questions, own.cpu())
            parts.append(
                [own, lexical, batch.offered, trees, batch.soft_labels, batch.acceptable, batch.any_of]
            )
        own, lexical, offered, trees, *answers = map(_stacked, zip(*parts, strict=True))
        if not np.isfinite(own).all():
            raise StokerError("The model gives NaN or infinite logits. Train it again with a lower --lr.")
        return Logits(self.schema, own, lexical, offered, trees), Answers(*answers)


def _stacked(tensors: Sequence[Any]) -> Any:
    """Concatenate the chunks, padding them to the same number of columns."""
    if tensors[0] is None:
        return None
    if len(tensors) > 1 and tensors[0].ndim == 2:
        width = max(tensor.shape[1] for tensor in tensors)
        tensors = [F.pad(tensor, (0, width - tensor.shape[1])) for tensor in tensors]
    return as_array(torch.cat(list(tensors)))
