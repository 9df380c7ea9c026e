"""`Stage(watch=)`: samples from the model at each evaluation, which leave no trace in it."""

import io
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.evaluation import evaluation_mode
from stoker.engine.hardware.ranks import losing_peers
from stoker.engine.step import Stepper
from stoker.engine.task import Step
from stoker.errors import InputError
from stoker.runs.files import replacing, writing

_MOST_IMAGES = 64
_GAP_PIXELS = 2


def take_samples(stepper: Stepper) -> dict[str, dict[str, str]]:
    """For the event: "texts", and "images" as files in the run folder. Every rank calls the function."""
    run, watch = stepper.run, stepper.stage.watch
    assert watch is not None
    step = Step(run.state.position.step, run.state.stage.steps)
    seed_all(derive(run.call.seed, "watch"), run.device.where)  # the same noise each time, to compare by
    with evaluation_mode(stepper), torch.no_grad(), losing_peers(), run.device.autocast():
        samples = stepper.replica.apply(lambda model, _: watch(model, step), None)
    if not isinstance(samples, Mapping) or not all(isinstance(own, str | Tensor) for own in samples.values()):
        raise InputError(
            'watch must return names, each with one string or one tensor of images, as in {"answer": "..."}. '
            "Join a list of texts, and convert an array or a PIL image to a tensor."
        )

    def save(name: str, images: Tensor) -> str:
        png = _png(_grid(name, images))
        file = f"samples/stage{run.state.stage_index + 1}-step{step.index}-{xxhash.xxh32_hexdigest(png)}.png"
        with writing(path := run.folder.sample(file)):
            path.parent.mkdir(exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(png)
        return file

    images = {str(name): own for name, own in samples.items() if isinstance(own, Tensor)}
    return {
        "texts": {str(name): own for name, own in samples.items() if isinstance(own, str)},
        "images": run.ranks.on_first(lambda: {name: save(name, own) for name, own in images.items()}),
    }


def _grid(name: str, images: Tensor) -> Tensor:
    """[height, width, channel] in bytes. Floats run from 0 to 1, or from -1 if any is below 0."""
    shape = list(images.shape)
    if images.ndim == 2 or (images.ndim == 3 and len(images) not in (1, 3)):
        images = images.unsqueeze(-3)
    images = images[None] if images.ndim == 3 else images
    channels_last = len(shape) == 3 and shape[2] in (1, 3) and shape[0] not in (1, 3)
    if images.ndim != 4 or images.shape[1] not in (1, 3) or channels_last or not images.numel():
        raise InputError(
            f'watch gave "{name}" the shape {shape}. An image is [height, width] or [channel, '
            "height, width] with 1 or 3 channels, and may have a batch axis first."
        )
    images = images[:_MOST_IMAGES].cpu()
    if images.dtype != torch.uint8:
        images = images.float().nan_to_num(0)
        images = ((images + 1) / 2 if images.min() < 0 else images).clamp(0, 1).mul(255).round().byte()
    columns = math.ceil(math.sqrt(len(images)))
    images = F.pad(images, (0, _GAP_PIXELS, 0, _GAP_PIXELS, 0, 0, 0, -len(images) % columns))
    grid = images.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    return grid[:-_GAP_PIXELS, :-_GAP_PIXELS]


def _png(pixels: Tensor) -> bytes:
    from PIL import Image

    array: Any = pixels.squeeze(2).numpy()
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
