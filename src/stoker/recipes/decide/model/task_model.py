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
from stoker.recipes.decide.data.features import featurize
from stoker.recipes.decide.data.lexicon import Lexicon
from stoker.recipes.decide.data.schema import Example, Schema
from stoker.recipes.decide.evaluation.metrics import Answers
from stoker.recipes.decide.model.calibration import Logits
from stoker.recipes.decide.model.network import Decider
from stoker.recipes.decide.model.policy import Decisions, Policy

ROWS_AT_ONCE = 512
_NO_LEXICON = Lexicon(np.empty(0, np.int64), np.empty(0, np.float32))


@dataclasses.dataclass(frozen=True)
class TaskModel:
    model: Decider
    task: str
    policy: Policy
    device: Device

    @property
    def schema(self) -> Schema:
        return self.model.schemas[self.task]

    def names(self, example: Example) -> list[str]:
        """The choice that each of the row's logits stands for."""
        return [*self.schema.label_ids, *example.new_choices(self.schema)]

    def is_unseen_question(self, example: Example) -> bool:
        return bool(example.question) and not self.schema.rows_ask

    def decide(self, examples: Sequence[Example], max_error: float | None = None) -> Decisions:
        return self.decide_from_logits(examples, self.logits(examples)[0], max_error)

    def decide_from_logits(
        self, examples: Sequence[Example], logits: Logits, max_error: float | None
    ) -> Decisions:
        decided = self.policy.decide(logits, max_error)
        # Validation says nothing of a question that training never asked.
        bounded = (max_error or self.policy.max_error) is not None
        unanswerable = np.array(
            [e.is_blank or bool(e.lacks) or (bounded and self.is_unseen_question(e)) for e in examples]
        )
        return dataclasses.replace(decided, abstain=decided.abstain | unanswerable)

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
        vectors = self.model.encode(list(indices)).cpu().numpy()
        return dataclasses.replace(rows, vectors=vectors, vector_rows=np.array(owners))

    @torch.inference_mode()
    def _forward(self, batches: Iterable[Batch]) -> tuple[Logits, Answers]:
        parts = []
        for batch in batches:
            on_device = self.device.move(batch)
            logits = self.model(self.task, on_device), self.model.lexical(self.task, on_device)
            parts.append([*logits, batch.offered, batch.soft_labels, batch.acceptable, batch.any_of])
        own, lexical, offered, soft_labels, acceptable, any_of = map(_stacked, zip(*parts, strict=True))
        if not np.isfinite(own).all():
            raise StokerError("The model gives NaN or infinite logits. Train it again with a lower --lr.")
        return Logits(self.schema, own, lexical, offered), Answers(soft_labels, acceptable, any_of)


def _stacked(tensors: Sequence[Any]) -> Any:
    """Concatenate the chunks, padding them to the same number of columns."""
    if tensors[0] is None:
        return None
    if len(tensors) > 1 and tensors[0].ndim == 2:
        width = max(tensor.shape[1] for tensor in tensors)
        tensors = [F.pad(tensor, (0, width - tensor.shape[1])) for tensor in tensors]
    return as_array(torch.cat(list(tensors)))
