"""A stage's optimisers: one that its tasks share, and one for each task with its own `trains` or `optim`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from stoker.engine.optim.average import Average
from stoker.engine.optim.external import ExternalOptimizer
from stoker.engine.optim.optimizer import Optimizer
from stoker.engine.optim.parameters import only_training
from stoker.engine.parts import NormHistory, Part
from stoker.engine.settings import Optim
from stoker.engine.task import Stage, Task


@dataclass(frozen=True)
class TaskOptimizer:
    settings: Optim
    optimizer: Optimizer | ExternalOptimizer
    clipping: NormHistory
    left_alone: list[nn.Parameter]
    """What only the stage's other tasks train. It stays in train mode, and passes gradients on."""


class Optimizers:
    def __init__(
        self,
        model: nn.Module,
        stage: Stage,
        tasks: Mapping[str, Task],
        clipping: NormHistory,
        fast_bf16: bool,
        resolve: Callable[[Optim], Optim],
    ) -> None:
        """`clipping` is the state's own, for the optimiser that tasks share. `resolve` fills in "auto"."""
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.of_task: dict[str, TaskOptimizer] = {}
        self.parts: dict[str, Part] = {}
        """For the training state."""
        built: dict[str, TaskOptimizer] = {}
        for number, (name, task) in enumerate(tasks.items(), 1):
            suffix = "" if task.trains is None and task.optim is None else f"-task{number}"
            if suffix not in built:
                optim, norms = resolve(task.optim or stage.optim), NormHistory() if suffix else clipping
                with only_training(model, stage.trained_names({name: task})):
                    is_own = callable(optim.kind)
                    optimizer = (
                        ExternalOptimizer(model, optim) if is_own else Optimizer(model, optim, fast_bf16)
                    )
                    left_alone = [parameter for parameter in self.parameters if not parameter.requires_grad]
                built[suffix] = TaskOptimizer(optim, optimizer, norms, left_alone)
                self.parts[f"optimizer{suffix}"] = optimizer
                self.parts |= {f"clipping{suffix}": norms} if suffix else {}
            self.of_task[name] = built[suffix]
        self.take_turns = any(own.left_alone for own in built.values())
        """Some task's loss depends on weights that only another trains, so it may rise with nothing wrong."""
        averaged = [p for own in built.values() if own.settings.average for p in own.optimizer.parameters]
        externals = (own.optimizer for own in built.values() if isinstance(own.optimizer, ExternalOptimizer))
        self.average = Average(model, averaged, [own for own in externals if own.has_modes])
        self.parts["average"] = self.average
