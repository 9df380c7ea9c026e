"""One optimiser step: add up the micro-batches, divide once, check, clip, update."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from stoker.engine.data.batches import Batches, Share
from stoker.engine.data.micro_batches import Limits
from stoker.engine.data.sampler import BatchPlan, Draw
from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.hardware.devices import (
    Device,
    insist_on_determinism,
    is_out_of_memory,
    lacks_deterministic_kernel,
)
from stoker.engine.hardware.ranks import Ranks, losing_peers
from stoker.engine.hardware.replica import Replica
from stoker.engine.optim.clipping import clipped_norm
from stoker.engine.optim.optimizer import Optimizer
from stoker.engine.optim.schedules import rate_factor
from stoker.engine.safety.buffers import Buffers
from stoker.engine.settings import Runtime
from stoker.engine.state import Progress, StageState
from stoker.engine.task import Stage, Task
from stoker.errors import InputError, StokerError, listing

_LOWEST_LOSS_SCALE = 2.0**-16
_HIGHEST_LOSS_SCALE = 2.0**24
_STEPS_TO_DOUBLE_LOSS_SCALE = 500


@dataclass(frozen=True)
class Outcome:
    draw: Draw
    verdict: Literal["updated", "weightless", "loss", "gradient", "buffer"]
    """The last three name what was not finite. Only "updated" changed anything."""
    loss: float
    grad_norm: float
    lr: float
    tokens: int


@dataclass(frozen=True)
class _Sums:
    """Over all micro-batches and ranks."""

    total: float
    weight: float
    gradient_norm: float
    largest_buffer: float
    tokens: int


@dataclass
class Stepper:
    stage: Stage
    tasks: Mapping[str, Task]
    plan: BatchPlan
    batches: Batches
    replica: Replica
    optimizer: Optimizer
    device: Device
    ranks: Ranks
    runtime: Runtime
    notify: Callable[..., None]
    """`notify(event, message, **facts)` logs an event and warns of it."""

    def __post_init__(self) -> None:
        self.buffers = Buffers(self.replica.model)
        self.unsound = False
        """While true, the weights and the state do not belong together, and must not be saved on a fault."""
        self._insists = self.runtime.deterministic
        modules = self.replica.model.modules()
        self._after_update = [m for m in modules if callable(getattr(type(m), "after_update", None))]

    def limits(self, state: StageState) -> Limits:
        rows = min(self.runtime.micro_batch or 1 << 62, state.micro_batch or 1 << 62)
        if self.batches.assembler.coupled:  # only the user's limits count
            return Limits(rows, self.runtime.micro_tokens or 1 << 62)
        rows = min(rows, self.stage.batch_size)
        on_cpu = self.device.where.type == "cpu"
        return Limits(rows, self.runtime.micro_tokens or (2048 if on_cpu else 32768))

    def step(self, state: StageState) -> Outcome:
        """Take the step `state.progress.step`. The caller advances the count."""
        progress, optim = state.progress, self.stage.optim
        draw = self.plan.at(progress.step)
        sums, loss_scale = self._sums(state, draw)
        factor = rate_factor(optim, progress.step, state.steps) * progress.backoff
        loss = sums.total / sums.weight if sums.weight else math.nan
        # The ranks' gradients were averaged, and are still sums over rows.
        divisor = sums.weight * loss_scale / self.ranks.count
        norm = sums.gradient_norm / divisor if sums.weight else math.nan
        verdict = self._verdict(sums)
        if verdict != "updated":
            self._discard()
            return Outcome(draw, verdict, loss, norm, optim.lr * factor, sums.tokens)
        self.unsound = True
        self._adapt_loss_scale(progress, loss_scale)
        clipped = clipped_norm(norm, optim, progress.norms)
        self.optimizer.step(factor, divisor * (norm / clipped if 0 < clipped < norm else 1.0))
        self._clear_gradients()
        for module in self._after_update:
            if module.training:
                module.after_update()  # type: ignore[operator]
        if self.ranks.count > 1:
            self.replica.share_buffers(self.buffers.current())
        progress.updates += 1
        return Outcome(draw, verdict, loss, norm, optim.lr * factor, sums.tokens)

    def measure(self, state: StageState, salt: int = 0) -> tuple[float, float]:
        """The loss and gradient norm of the step `state.progress.step`, with no update.

        With a `salt`, the forward passes draw other random numbers than the step does.
        """
        sums, loss_scale = self._sums(state, self.plan.at(state.progress.step), salt)
        self._discard()
        weight = sums.weight or math.nan
        return sums.total / weight, sums.gradient_norm / (weight * loss_scale / self.ranks.count)

    def _verdict(self, sums: _Sums) -> Literal["updated", "weightless", "loss", "gradient", "buffer"]:
        if sums.weight == 0:
            return "weightless"
        if sums.weight < 0:
            raise InputError(f"The loss gave a Mean of weight {sums.weight:g}. A weight cannot be negative.")
        if self.stage.guard is None:
            return "updated"
        if not math.isfinite(sums.total + sums.weight):
            return "loss"
        if not math.isfinite(sums.gradient_norm):
            return "gradient"
        return "updated" if math.isfinite(sums.largest_buffer) else "buffer"

    def _sums(self, state: StageState, draw: Draw, salt: int = 0) -> tuple[_Sums, float]:
        """The step's sums and its loss scale, after as many tries as memory and fp16's range ask for."""
        scaled = self.device.precision == "fp16"
        loss_scale = state.progress.loss_scale if scaled else 1.0
        self.buffers.remember()
        while True:
            share = self.batches.at(state.progress.step, self.limits(state))
            try:
                if insisted := self._insists:
                    insist_on_determinism(True)
                sums = self._accumulate(self.tasks[draw.task], share, loss_scale, salt)
            except Exception as error:
                self._discard()
                if not self._work_around(error, state, draw, share):
                    error.add_note(f"In step {state.progress.step + 1}, on rows {listing(draw.rows, 10)}.")
                    raise
                continue
            finally:
                if insisted:
                    insist_on_determinism(False)
            overflowed = math.isfinite(sums.total) and not math.isfinite(sums.gradient_norm)
            if not (scaled and overflowed and loss_scale > _LOWEST_LOSS_SCALE):
                return sums, loss_scale
            self._discard()
            loss_scale /= 2

    def _accumulate(self, task: Task, share: Share, loss_scale: float, salt: int) -> _Sums:
        device, replica = self.device, self.replica
        totals: list[Tensor | float] = []
        weights: list[Tensor | float] = []
        passes = replica.passes(len(share.micro_batches))
        with losing_peers():
            for number in range(passes):
                counts = number < len(share.micro_batches) and not share.stand_in
                micro = share.micro_batches[min(number, len(share.micro_batches) - 1)]
                seed_all(derive(micro.seed, salt) if salt else micro.seed, device.where)
                with replica.accumulating(last=number == passes - 1):
                    with device.autocast():
                        mean = replica.loss(task.loss, device.place(micro.batch))
                    self._backward(mean.total, mean.weight, loss_scale if counts else 0.0)
                if counts:
                    totals.append(mean.total.detach() if isinstance(mean.total, Tensor) else mean.total)
                    weights.append(mean.weight)
            gradients, counted = replica.gradients(self.optimizer.parameters)
        norms = torch._foreach_norm(counted) if counted else ()
        if self.device.where.type != "cpu":  # the device is busy, and the next line would only wait for it
            self.batches.prefetch(device.pin)
        largest, *numbers = _to_floats([self.buffers.largest(), *totals, *weights, *norms])
        count = len(totals)
        squares = sum(norm * norm for norm in numbers[2 * count :])
        mine = [sum(numbers[:count]), sum(numbers[count : 2 * count]), squares, largest, share.tokens]
        total, weight, squares, largest, tokens = self.ranks.sum(mine)
        if weight and not gradients:
            raise InputError(f'Stage "{self.stage.name}": the loss reaches no parameter that trains.')
        return _Sums(total, weight, math.sqrt(squares), largest, int(tokens))

    def _backward(self, total: Tensor | float, weight: Tensor | float, scale: float) -> None:
        if isinstance(weight, Tensor) and weight.requires_grad:
            raise InputError("A Mean's weight has a gradient, which would be ignored. Detach it.")
        if isinstance(total, Tensor) and total.requires_grad:
            (total if scale == 1 else total.float() * scale).backward()
        elif self.ranks.count > 1:
            raise InputError(
                "With several ranks, every micro-batch's loss has to come from the model. Where there is "
                "nothing to score, return Mean(output.sum() * 0, 0)."
            )

    def _work_around(self, error: Exception, state: StageState, draw: Draw, share: Share) -> bool:
        """Change what made the step fail, if that can be done, so that it may be tried again."""
        if self._insists and lacks_deterministic_kernel(error):
            self._insists = False
            if self.ranks.count > 1:
                raise StokerError(f"{str(error).split(', but')[0]}. Pass deterministic=False.") from error
            self.notify("warning", f"{str(error).split(', but')[0]}, so a resume may not be exact.")
            return True
        if self.replica.sharded and "mixed torch.Tensor and DTensor" in str(error):
            raise StokerError(
                "A sharded layer's weights were used outside its forward pass, where each rank has only its "
                "part. Call the layers of a ModuleList or Sequential as layer(x), or do without shard."
            ) from error
        if not is_out_of_memory(error):
            return False
        rows = max(micro.rows for micro in share.micro_batches)
        place = f'Out of memory in step {state.progress.step + 1} of stage "{self.stage.name}"'
        if not self.tasks[draw.task].splits_into_micro_batches:
            raise StokerError(
                f"{place}, whose task cannot be split. Start a new run with a smaller batch_size. If "
                "BatchNorm is the reason and may see parts of a batch, pass Task(split=True)."
            ) from error
        if rows <= (3 if self.batches.assembler.coupled else 1):  # under BatchNorm, no half may be one row
            few = "one row" if rows == 1 else f"{rows} rows"
            raise StokerError(f"{place}, with {few} at a time. Shorten the rows, or shard.") from error
        if self.ranks.count > 1:
            raise StokerError(
                f"{place}, with {rows} rows in a micro-batch. Start the run again with "
                f"micro_batch={rows // 2} (--micro-batch {rows // 2}); it resumes from its last checkpoint."
            ) from error
        state.micro_batch = (rows + 1) // 2
        message = f"{place}. Going on with micro-batches of {state.micro_batch} rows."
        self.notify("out_of_memory", message, step=state.progress.step + 1, micro_batch=state.micro_batch)
        return True

    def _adapt_loss_scale(self, progress: Progress, used: float) -> None:
        if self.device.precision != "fp16":
            return
        progress.steps_at_scale = progress.steps_at_scale + 1 if used == progress.loss_scale else 0
        progress.loss_scale = used
        if progress.steps_at_scale >= _STEPS_TO_DOUBLE_LOSS_SCALE:
            progress.loss_scale, progress.steps_at_scale = min(2 * used, _HIGHEST_LOSS_SCALE), 0

    def _discard(self) -> None:
        self._clear_gradients()
        self.buffers.restore()

    def _clear_gradients(self) -> None:
        for parameter in self.optimizer.parameters:
            parameter.grad = None


def _to_floats(numbers: list[Tensor | float]) -> list[float]:
    """Those on a GPU come over together, which is the step's one wait for it."""
    remote = [n.reshape(()).float() for n in numbers if isinstance(n, Tensor) and not n.is_cpu]
    fetched = iter(torch.stack(remote).tolist() if remote else ())
    return [next(fetched) if isinstance(n, Tensor) and not n.is_cpu else float(n) for n in numbers]
