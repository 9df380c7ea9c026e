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

ROWS_AT_ONCE = 512
_MOST_REMEMBERED = 20_000
_NO_LEXICON = Lexicon(np.empty(0, np.int64), np.empty(0, np.float32))


@dataclasses.dataclass(frozen=True)
class TaskModel:
    model: Decider
    task: str
    policy: Policy
    device: Device
    trees: Trees | None = None
    vectors: dict[str, Any] | None = None
    """The embeddings of the texts that a call has met so far. Its tasks share them."""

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

    def decide(self, examples: Sequence[Example]) -> Decisions:
        return self.decide_from_logits(examples, self.logits(examples)[0])

    def decide_from_logits(self, examples: Sequence[Example], logits: Logits) -> Decisions:
        decided = self.policy.decide(logits)
        unanswerable = np.array([e.is_blank or bool(e.lacks) or self.is_unseen_question(e) for e in examples])
        sets = decided.sets | (decided.offered & unanswerable[:, None])
        return dataclasses.replace(decided, abstain=decided.abstain | unanswerable, sets=sets)

    def logits(self, examples: Sequence[Example]) -> tuple[Logits, Answers]:
        chunks = in_chunks(examples, ROWS_AT_ONCE)
        return self._forward(self._rows(chunk).batch(range(len(chunk))) for chunk in chunks)

    def logits_of_encoded(self, rows: Rows) -> tuple[Logits, Answers]:
        """For rows whose texts are already embedded."""
        return self._forward(map(rows.batch, in_chunks(range(len(rows)), ROWS_AT_ONCE)))

    def _rows(self, examples: Sequence[Example]) -> Rows:
        schema, indices = self.schema, dict[str, int]()
        rows = Rows(featurize(schema, self.model.lexicons.get(self.task, _NO_LEXICON), examples), schema)
        if not schema.text:
            return rows
        owners = [indices.setdefault(text, len(indices)) for e in examples for text in e.texts(schema)]
        return dataclasses.replace(rows, vectors=self._encode(list(indices)), vector_rows=np.array(owners))

    def _encode(self, texts: Sequence[str]) -> Any:
        known = {} if self.vectors is None else self.vectors
        if len(known) > _MOST_REMEMBERED:
            known.clear()
        if new := [text for text in texts if text not in known]:
            known.update(zip(new, self.model.encode(new).cpu().numpy(), strict=True))
        return np.stack([known[text] for text in texts])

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
