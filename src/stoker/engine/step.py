"""One optimiser step: add up the micro-batches, divide once, check, clip, update."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from stoker.engine.data.batches import Batches, RankBatch
from stoker.engine.data.micro_batches import Limits, default_tokens
from stoker.engine.data.sampler import Sample
from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.hardware import devices
from stoker.engine.hardware.ranks import Ranks, losing_peers
from stoker.engine.hardware.replica import Replica
from stoker.engine.optim.clipping import clipped_norm
from stoker.engine.optim.optimizer import Optimizer
from stoker.engine.optim.optimizers import Optimizers
from stoker.engine.optim.parameters import within
from stoker.engine.optim.schedules import lr_factor
from stoker.engine.parts import Part
from stoker.engine.run import Run
from stoker.engine.safety.buffers import Buffers
from stoker.engine.safety.memory import halve_micro_batch
from stoker.engine.settings import Optim
from stoker.engine.task import Mean, Step, Task
from stoker.errors import InputError, StokerError, listing

_LOWEST_LOSS_SCALE = 2.0**-16
_HIGHEST_LOSS_SCALE = 2.0**24
_STEPS_TO_DOUBLE_LOSS_SCALE = 500
_NO_LIMIT = 1 << 62
_UNKNOWN_LENGTH = 1000  # for the passes that compile a loss, before a budget has set the length

NotFinite = Literal["loss", "gradient", "buffer"]


@dataclass(slots=True)
class Gradients:
    """What a batch gave over all micro-batches and ranks. The gradients themselves are in `.grad`."""

    sample: Sample
    loss: float
    """NaN, like the norm, if the batch had no weight."""
    norm: float
    weight: float
    divisor: float
    """Dividing `.grad` by this gives the gradient of the mean loss."""
    loss_scale: float
    not_finite: NotFinite | None
    tokens: int
    data_wait_seconds: float
    terms: dict[str, float]
    """What the loss logged."""

    @property
    def usable(self) -> bool:
        return self.weight != 0 and self.not_finite is None


class Stepper:
    """`compute` leaves the weights as they are, so it may fail or be repeated. Only `update` changes them."""

    def __init__(self, run: Run, batches: Batches, replica: Replica, paused: Sequence[str]) -> None:
        """`paused` names the parameters that are frozen for this stage only."""
        self.run, self.stage, self.state, self.device = run, run.stage, run.state, run.device
        self.batches, self.replica = batches, replica
        self.tasks: Mapping[str, Task] = batches.assembler.tasks
        self.optimizers = self._new_optimizers()
        self.sampler = batches.assembler.sampler
        self.buffers = Buffers(replica.model)
        self._deterministic = run.runtime.deterministic
        self._default_tokens = default_tokens(replica.model, self.device.where)
        self.trained_names = run.stage.trained_names(self.tasks)
        # A module that the user froze, such as a copy for an average, is called although it is in eval mode.
        self._after_update: list[Any] = [
            module
            for name, module in replica.model.named_modules()
            if callable(getattr(type(module), "after_update", None))
            and (module.training or not any(within(parameter, name) for parameter in paused))
        ]

    def _new_optimizers(self, resolve: Callable[[Optim], Optim] | None = None) -> Optimizers:
        state, fast_bf16 = self.state, devices.fast_at_bf16(self.device.where)
        resolve = resolve or (lambda optim: optim.at(state.stage.lr))
        return Optimizers(self.replica.model, self.stage, self.tasks, state.clipping, fast_bf16, resolve)

    def build_optimizers(self, resolve: Callable[[Optim], Optim] | None = None) -> None:
        """Afresh, at the stage's chosen learning rate or with the settings that `resolve` gives."""
        self.state.replace(dict.fromkeys(self.optimizers.parts, Part()))
        del self.optimizers  # two may not fit on the device
        self.optimizers = self._new_optimizers(resolve)
        self.state.replace(self.optimizers.parts)

    def step_at(self, index: int) -> Step:
        total = self.state.stage.steps or _UNKNOWN_LENGTH
        return Step(min(index, total - 1), total)

    def limits(self) -> Limits:
        """How large a micro-batch may be."""
        runtime = self.run.runtime
        rows = min(runtime.micro_batch or _NO_LIMIT, self.state.stage.micro_batch or _NO_LIMIT)
        if self.batches.assembler.coupled:  # under BatchNorm, the default limits would change the result
            return Limits(rows, runtime.micro_tokens or _NO_LIMIT)
        return Limits(min(rows, self.stage.batch_size), runtime.micro_tokens or self._default_tokens)

    def compute(self, index: int, salt: int = 0) -> Gradients:
        """Run the forward and backward passes of a step. Out of memory or an fp16 overflow is retried.

        With a `salt`, the forward passes draw other random numbers than the step does.
        """
        sample, waited = self.sampler.at(index), 0.0
        fp16 = self.device.precision == "fp16"
        loss_scale = self.state.loss_scale.scale if fp16 else 1.0
        self.buffers.remember()
        while True:
            started = time.perf_counter()
            batch = self.batches.at(index, self.limits())
            waited += time.perf_counter() - started
            try:
                with self._computing(sample.task):
                    gradients = self._accumulate(index, sample, batch, loss_scale, salt, waited)
            except Exception as error:
                error.add_note(f"In step {index + 1}, on rows {listing(sample.rows, 10)}.")
                self.discard()
                if not self._prepare_retry(error, index, sample, batch):
                    raise
                continue
            overflowed = math.isfinite(gradients.loss) and not math.isfinite(gradients.norm)
            if not (fp16 and overflowed and loss_scale > _LOWEST_LOSS_SCALE):
                return gradients
            self.discard()
            loss_scale /= 2

    def update(self, gradients: Gradients) -> float:
        """Apply or drop the gradients. Returns the learning rate. The caller advances the step."""
        own = self.optimizers.of_task[gradients.sample.task]
        state, optim, norm = self.state, own.settings, gradients.norm
        scheduled = lr_factor(optim, state.position.step, state.stage.steps, state.stage.lengthened)
        factor = scheduled * state.guard.backoff
        if not gradients.usable:
            self.discard()
            return float(optim.lr) * factor
        self._adapt_loss_scale(gradients.loss_scale)
        clipped = clipped_norm(norm, optim, own.clipping)
        if self._after_update or callable(optim.kind):  # what they draw has to be the same on all ranks
            seed_all(derive(self.batches.assembler.seed, state.position.step, "update"), self.device.where)
        own.optimizer.step(factor, gradients.divisor * (norm / clipped if 0 < clipped < norm else 1.0))
        self._clear_gradients()
        for module in self._after_update:
            module.after_update()
        if optim.average:
            self.optimizers.average.update(own.optimizer.parameters, optim.average)
        if self.run.ranks.count > 1:
            self.replica.broadcast_buffers(self.buffers.current())
        state.position.updates += 1
        return float(optim.lr) * factor

    def measure(self, index: int, salt: int = 0) -> tuple[float, float]:
        """A step's loss and gradient norm under the present weights, with no update."""
        gradients = self.compute(index, salt)
        self.discard()
        return gradients.loss, gradients.norm

    def discard(self) -> None:
        """Undo `compute`: drop the gradients, and restore buffers such as BatchNorm's statistics."""
        self._clear_gradients()
        self.buffers.restore()

    @contextlib.contextmanager
    def _computing(self, task: str) -> Iterator[None]:
        """With deterministic kernels enforced, and no gradient for what only other tasks train."""
        deterministic, left_alone = self._deterministic, self.optimizers.of_task[task].left_alone

        def enforce(on: bool) -> None:
            if deterministic:
                devices.enforce_deterministic_kernels(on)
            for parameter in left_alone:
                parameter.requires_grad_(not on)

        enforce(True)
        try:
            yield
        finally:
            enforce(False)

    def _accumulate(
        self, index: int, sample: Sample, batch: RankBatch, loss_scale: float, salt: int, waited: float
    ) -> Gradients:
        device, replica, ranks = self.device, self.replica, self.run.ranks
        task, optimizer = self.tasks[sample.task], self.optimizers.of_task[sample.task].optimizer
        totals: list[Tensor | float] = []
        weights: list[Tensor | float] = []
        terms: list[tuple[str, Mean]] = []
        passes = replica.passes(len(batch.micro_batches))
        with losing_peers():
            for number in range(passes):
                # A rank with too few micro-batches repeats one with a zero loss, to join the collectives.
                counts = number < len(batch.micro_batches) and not batch.is_filler
                micro = batch.micro_batches[min(number, len(batch.micro_batches) - 1)]
                seed_all(derive(micro.seed, salt) if salt else micro.seed, device.where)
                step = {"step": self.step_at(index)} if task.takes_step else {}
                with replica.accumulating(last=number == passes - 1):
                    with device.autocast():
                        mean = replica.loss(task.loss, device.move(micro.batch), **step)
                    self._backward(mean, loss_scale if counts else 0.0)
                if counts:
                    totals.append(mean.total.detach() if isinstance(mean.total, Tensor) else mean.total)
                    weights.append(mean.weight)
                    terms += step["step"].terms.items() if step else ()
            gradients, counted = replica.gradients(optimizer.parameters, isinstance(optimizer, Optimizer))
        norms = torch._foreach_norm(counted) if counted else ()
        if device.where.type != "cpu":  # the device is busy, and the next line would only wait for it
            self.batches.prefetch(device.pin)
        logged = [number for _, term in terms for number in (term.total, term.weight)]
        numbers = _to_floats([*logged, self.buffers.largest(), *totals, *weights, *norms])
        merged = _merge_terms(terms, numbers[: len(logged)], ranks) if task.takes_step else {}
        largest_buffer, *numbers = numbers[len(logged) :]
        count = len(totals)
        total, weight = sum(numbers[:count]), sum(numbers[count : 2 * count])
        squares = sum(norm * norm for norm in numbers[2 * count :])
        total, weight, squares, largest_buffer, tokens = ranks.sum(
            [total, weight, squares, largest_buffer, batch.tokens]
        )
        if weight and not gradients:
            raise InputError(f'Stage "{self.stage.name}": the loss reaches no parameter that trains.')
        if weight < 0:
            raise InputError(f"The loss gave a Mean of weight {weight:g}. A weight cannot be negative.")
        # The ranks' gradients were averaged, and are still sums over rows.
        divisor = (weight or math.nan) * loss_scale / ranks.count
        loss, norm = total / (weight or math.nan), math.sqrt(squares) / divisor
        guarded = weight and self.stage.guard
        not_finite = _not_finite(total + weight, squares, largest_buffer) if guarded else None
        return Gradients(
            sample, loss, norm, weight, divisor, loss_scale, not_finite, int(tokens), waited, merged
        )

    def _backward(self, mean: Mean, scale: float) -> None:
        if isinstance(mean.weight, Tensor) and mean.weight.requires_grad:
            raise InputError("A Mean's weight has a gradient, which would be ignored. Detach it.")
        if isinstance(mean.total, Tensor) and mean.total.requires_grad:
            (mean.total if scale == 1 else mean.total.float() * scale).backward()
        elif self.run.ranks.count > 1:
            raise InputError(
                "With several ranks, every micro-batch's loss has to come from the model. Where there is "
                "nothing to score, return Mean(output.sum() * 0, 0)."
            )

    def _prepare_retry(self, error: Exception, index: int, sample: Sample, batch: RankBatch) -> bool:
        """Remove the cause of a failed step, if possible. Returns whether to try it again."""
        if self._deterministic and devices.lacks_deterministic_kernel(error):
            self._deterministic, cause = False, str(error).split(", but")[0]
            if self.run.ranks.count > 1:
                raise StokerError(f"{cause}. Pass deterministic=False.") from error
            self.run.events.warn(f"{cause}, so a resume may not be exact.")
            return True
        if self.replica.sharded and "mixed torch.Tensor and DTensor" in str(error):
            raise StokerError(
                "A sharded layer's weights were used outside its forward pass, where each rank has only its "
                "part. Call the layers of a ModuleList or Sequential as layer(x), or do without shard."
            ) from error
        if devices.is_out_of_memory(error):
            halve_micro_batch(self.run, self.batches.assembler, sample.task, batch, index)
            return True
        return False

    def _adapt_loss_scale(self, used: float) -> None:
        if self.device.precision != "fp16":
            return
        own = self.state.loss_scale
        own.steps_at_scale = own.steps_at_scale + 1 if used == own.scale else 0
        own.scale = used
        if own.steps_at_scale >= _STEPS_TO_DOUBLE_LOSS_SCALE:
            own.scale, own.steps_at_scale = min(2 * used, _HIGHEST_LOSS_SCALE), 0

    def _clear_gradients(self) -> None:
        for parameter in self.optimizers.parameters:
            parameter.grad = None


def _merge_terms(terms: list[tuple[str, Mean]], numbers: list[float], ranks: Ranks) -> dict[str, float]:
    """`numbers` has each term's total and weight on the host. Ranks may have logged different names."""
    own = list(zip([name for name, _ in terms], numbers[::2], numbers[1::2], strict=True))
    merged: dict[str, Mean] = {}
    for name, total, weight in (term for each in ranks.gather(own) for term in each):
        merged[name] = merged.get(name, Mean(0.0, 0.0)) + Mean(total, weight)
    return {name: mean.value for name, mean in merged.items() if mean.weight}


def _not_finite(loss: float, gradient: float, buffer: float) -> NotFinite | None:
    if not math.isfinite(loss):
        return "loss"
    if not math.isfinite(gradient):
        return "gradient"
    return None if math.isfinite(buffer) else "buffer"


def _to_floats(numbers: list[Tensor | float]) -> list[float]:
    """Fetch all GPU scalars in one transfer, which is the step's only host synchronisation."""
    remote = [n.reshape(()).float() for n in numbers if isinstance(n, Tensor) and not n.is_cpu]
    fetched = iter(torch.stack(remote).tolist() if remote else ())
    return [next(fetched) if isinstance(n, Tensor) and not n.is_cpu else float(n) for n in numbers]
