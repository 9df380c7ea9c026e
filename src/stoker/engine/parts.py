"""The parts of a `TrainState`. The optimiser is one too."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stoker.decoding import decode
from stoker.runs.tensors import is_sharded, local, local_rows

Values = Mapping[str, Any]
Metrics = dict[str, float | None]


class Part:
    """Saves and loads JSON values and tensors. For a dataclass, the defaults save and load its fields."""

    def values(self) -> Values:
        return dataclasses.asdict(self) if dataclasses.is_dataclass(self) else {}

    def tensors(self) -> Mapping[str, Tensor]:
        return {}

    def load(self, values: Values, tensors: Mapping[str, Tensor]) -> None:
        """A field that an older checkpoint lacks gets its default."""
        vars(self).update(vars(decode(type(self), values, "A checkpoint's state.json")))


class Weights(Part):
    """A model's parameters and buffers."""

    def __init__(self, model: nn.Module, sharded: bool = False) -> None:
        self._model, self.sharded = model, sharded

    def tensors(self) -> Mapping[str, Tensor]:
        return self._model.state_dict(keep_vars=True)

    @torch.no_grad()
    def load(self, values: Values, tensors: Mapping[str, Tensor]) -> None:
        if not self.sharded:
            self._model.load_state_dict(dict(tensors))
            return
        unsharded = {}
        for name, tensor in self._model.state_dict().items():
            if is_sharded(tensor):
                local(tensor).copy_(local_rows(tensors[name], tensor))
            else:
                unsharded[name] = tensors[name]
        self._model.load_state_dict(unsharded, strict=False)  # which also calls set_extra_state


@dataclass
class StageResult:
    """How a stage went."""

    name: str
    planned_steps: int
    steps: int
    selected_step: int
    """The step whose weights the stage ended with."""
    metrics: Metrics
    """The validation metrics of those weights."""
    stopped_early: bool
    skipped: int
    rollbacks: int
    trained_parameters: int
    seconds: float
    lr: float | None = None
    """The learning rate that was chosen for "auto"."""


@dataclass
class History(Part):
    """What outlasts a stage. All other parts start afresh with each one."""

    finished: list[StageResult] = field(default_factory=list)
    last_step: str | None = None
    """Once all stages are finished: the checkpoint from which a lengthened run goes on."""
    last_planned_from: str = ""
    """The `planned_from` of the last finished stage."""
    first_checkpoints: list[str] = field(default_factory=list)
    """The first checkpoint of each stage before the last, kept to check that its code is unchanged."""
    forked_at: list[str] = field(default_factory=list)
    """A fork's first checkpoint, and those of its stage that it reads. No step before it can be repeated."""
    lengths: dict[str, int] = field(default_factory=dict)
    """The planned steps that a fork takes from its parent, by the stage's name and `planned_from`."""
    seconds: float = 0.0
    log_bytes: int = 0
    """The length of metrics.jsonl, to which a resume truncates it."""
    layout: dict[str, Any] = field(default_factory=dict)


@dataclass
class LrTrial:
    lr: float
    steps: int
    loss: float | None
    """None if it was not finite."""


@dataclass
class StageState(Part):
    steps: int = 0
    """The planned length; 0 until the stage has begun."""
    planned_from: str = ""
    """A digest of the settings that gave that length. A fork empties it, and may then plan fewer steps."""
    lengthened: list[list[int]] = field(default_factory=list)
    """For each time that the stage was lengthened, the steps done and the length before."""
    rows: dict[str, list[int]] = field(default_factory=dict)
    """Each task's numbers of training and validation rows."""
    derived: dict[str, Any] = field(default_factory=dict)
    """For derived data: its "fingerprints", and the "layout" that gave it."""
    entry: str | None = None
    """The checkpoint whose weights the stage's data is derived from."""
    micro_batch: int | None = None
    """The most rows in a micro-batch, once a step has run out of memory."""
    lr_trials: list[LrTrial] = field(default_factory=list)
    lr: float | None = None
    """The learning rate that those chose."""
    skipped: int = 0
    seconds: float = 0.0


@dataclass
class Position(Part):
    step: int = 0
    """Steps done, which is also the index of the next one."""
    updates: int = 0
    """The steps that changed the weights."""
    evaluated_at: int | None = None


@dataclass
class LossScale(Part):
    """For fp16, whose small gradients would underflow."""

    scale: float = 1024.0
    steps_at_scale: int = 0


@dataclass
class NormHistory(Part):
    """ZClip's running statistics of the gradient norm."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0


@dataclass
class LossTrend:
    """Running statistics of one task's training loss."""

    count: int = 0
    first: float | None = None
    first_step: int = 0
    """The index of the step that had the first loss."""
    first_mean: float = 0.0
    """The mean loss of the first few steps."""
    mean: float = 0.0
    lowest_mean: float = 0.0
    variance: float = 0.0
    high_steps: int = 0
    """The length of the current loss spike, which began at the index `high_since`."""
    high_since: int = 0


@dataclass
class GuardState(Part):
    backoff: float = 1.0
    """A factor on the learning rate, below 1 after a bad step."""
    bad_steps: int = 0
    """Steps in a row that were not finite, from the index `bad_since`."""
    bad_since: int = 0
    trends: dict[str, LossTrend] = field(default_factory=dict)


@dataclass
class Anchor:
    """A checkpoint that a rollback may return to."""

    step: int
    checkpoint: str


@dataclass
class Rollbacks(Part):
    count: int = 0
    anchors: list[Anchor] = field(default_factory=list)
    passed_over: list[list[int]] = field(default_factory=list)
    """Ranges [start, stop) of step indices that make no update."""
    strikes: int = 0
    """Rollbacks since training was last stable."""
    trouble_until: int = 0
    """The learning rate stays lowered up to this step index."""
    calm_steps: int = 0
    """Normal updates since then."""


@dataclass
class Best:
    step: int
    score: float
    """The selected metric, negated if higher is better."""
    metrics: Metrics
    checkpoint: str
    diverged: bool = False
    """Whether training had already diverged at this step."""
    earlier: str | None = None
    """The checkpoint of the best before this one, from which it can be trained again."""


@dataclass
class Selection(Part):
    metrics: Metrics = field(default_factory=dict)
    """Those of the latest evaluation."""
    best: Best | None = None
    score_to_beat: float | None = None
    evaluations_without_gain: int = 0
    stopped_early: bool = False


@dataclass(frozen=True)
class Trouble:
    """Why the guard calls for a rollback."""

    reason: str
    since: int
    """The index of the first step under suspicion: the one before the symptom, whose update caused it."""
