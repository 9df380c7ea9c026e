"""Everything but tensors that decides a future step. A checkpoint stores it as JSON."""

from dataclasses import dataclass, field
from typing import Any

from stoker.engine.optim.clipping import NormHistory


@dataclass
class LossTrend:
    """What one task's loss has been like."""

    count: int = 0
    first: float | None = None
    first_step: int = 0
    """The index of the step that had the first loss."""
    first_mean: float = 0.0
    mean: float = 0.0
    lowest_mean: float = 0.0
    variance: float = 0.0
    high_steps: int = 0
    high_since: int = 0


@dataclass
class Progress:
    """The part of a stage's state that a rollback takes back."""

    step: int = 0
    """Steps done, which is also the index of the next one."""
    updates: int = 0
    evaluated_at: int | None = None
    loss_scale: float = 1024.0
    steps_at_scale: int = 0
    backoff: float = 1.0
    bad_steps: int = 0
    bad_since: int = 0
    norms: NormHistory = field(default_factory=NormHistory)
    trends: dict[str, LossTrend] = field(default_factory=dict)


@dataclass
class Anchor:
    """A checkpoint that a rollback may return to."""

    step: int
    checkpoint: str


@dataclass
class Recovery:
    """What a stage has learnt from its rollbacks."""

    anchors: list[Anchor] = field(default_factory=list)
    passed_over: list[list[int]] = field(default_factory=list)
    """Ranges [start, stop) of step indices that make no update."""
    strikes: int = 0
    """Rollbacks since the last progress."""
    trouble_until: int = 0
    calm_steps: int = 0


@dataclass
class Best:
    step: int
    score: float
    """The selected metric, negated if higher is better."""
    metrics: dict[str, float | None]
    checkpoint: str
    diverged: bool = False
    """Whether the training loss had by then lost what it had gained."""


@dataclass
class StageState:
    steps: int = 0
    """The planned length; 0 until the stage is opened."""
    planned_from: str = ""
    """A digest of the settings that gave that length."""
    rows: dict[str, list[int]] = field(default_factory=dict)
    derived: dict[str, Any] = field(default_factory=dict)
    """For derived data: its "fingerprints", and the "layout" that gave it."""
    entry: str | None = None
    """The checkpoint whose weights the stage's data is derived from."""
    micro_batch: int | None = None
    """The rows in a micro-batch that memory was found to allow."""
    progress: Progress = field(default_factory=Progress)
    recovery: Recovery = field(default_factory=Recovery)
    metrics: dict[str, float | None] = field(default_factory=dict)
    best: Best | None = None
    score_to_beat: float | None = None
    evaluations_without_gain: int = 0
    stopped_early: bool = False
    skipped: int = 0
    rollbacks: int = 0
    seconds: float = 0.0

    @property
    def done(self) -> bool:
        return self.stopped_early or self.progress.step >= self.steps


@dataclass
class StageResult:
    """How a stage went."""

    name: str
    planned_steps: int
    steps: int
    selected_step: int
    """The step whose weights the stage ended with."""
    metrics: dict[str, float | None]
    """The validation metrics of those weights."""
    stopped_early: bool
    skipped: int
    rollbacks: int
    trained_parameters: int
    seconds: float


@dataclass
class RunState:
    finished: list[StageResult] = field(default_factory=list)
    stage: StageState = field(default_factory=StageState)
    """Of the stage after the finished ones."""
    last_step: str | None = None
    """Once all stages are finished: the checkpoint from which a lengthened run goes on."""
    last_planned_from: str = ""
    first_checkpoints: list[str] = field(default_factory=list)
    """Of the stages before the last, from which a later start checks that their code is unchanged."""
    seconds: float = 0.0
    log_bytes: int = 0
    layout: dict[str, Any] = field(default_factory=dict)

    @property
    def finished_steps(self) -> int:
        return sum(result.steps for result in self.finished)

    def needs(self) -> list[str]:
        """The checkpoints that a run going on from here may read."""
        stage = self.stage
        names = [
            self.last_step,
            stage.entry,
            stage.best.checkpoint if stage.best else None,
            *self.first_checkpoints,
        ]
        return sorted({*filter(None, names), *(anchor.checkpoint for anchor in stage.recovery.anchors)})
