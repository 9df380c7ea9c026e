"""A `decide` model in its folder."""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from stoker.engine.public import Device
from stoker.errors import InputError
from stoker.kit.stored import read_setup, rebuilt, write_setup
from stoker.nn.encoders import PretrainedEncoder, rebuild_encoder
from stoker.nn.inference import prepack_weights
from stoker.recipes.decide.data.lexicon import Lexicon
from stoker.recipes.decide.data.schema import Schema
from stoker.recipes.decide.model import plugins
from stoker.recipes.decide.model.network import Decider, key
from stoker.recipes.decide.model.policy import Policy
from stoker.recipes.decide.model.privacy import anonymised
from stoker.recipes.decide.model.task_model import TaskModel
from stoker.recipes.decide.model.trees import Trees
from stoker.recipes.decide.model.unseen.alignment import Alignment
from stoker.recipes.decide.model.unseen.encodings import Encodings, Pretrained
from stoker.recipes.decide.model.unseen.prototypes import Prototypes
from stoker.runs.files import writing
from stoker.runs.model_folder import ModelFolder
from stoker.runs.tensors import HostTensors, StoredTensors

_ENCODER = "encoder"
_TREES, _MATCHERS, _PRETRAINED = "trees.safetensors", "matchers.safetensors", "pretrained.safetensors"


@dataclass(frozen=True)
class TaskSetup:
    schema: Schema
    policy: Policy
    weight: float = 1.0
    state_encoder: str | None = None


@dataclass(frozen=True)
class Setup:
    """All of a model but its tensors."""

    tasks: dict[str, TaskSetup]
    max_tokens: int


def save_setup(folder: Path, model: Decider, setup: Setup) -> None:
    tasks = {
        name: dataclasses.replace(task, schema=anonymised(task.schema)) for name, task in setup.tasks.items()
    }
    for name, task in setup.tasks.items():
        if task.state_encoder and (file := plugins.source_file(task.state_encoder)):
            copy = f"{name}_state_encoder.py"
            with writing(folder):
                shutil.copyfile(file, folder / copy)
            tasks[name] = dataclasses.replace(
                tasks[name], state_encoder=f"{copy}:{task.state_encoder.rpartition(':')[2]}"
            )
    write_setup(folder, "decide", dataclasses.replace(setup, tasks=tasks))
    if model.encoder is not None:
        model.encoder.save_setup(folder / _ENCODER)


def save_fitted(folder: Path, task_models: Sequence[TaskModel]) -> None:
    """The tensors that were fitted beside the network."""
    _write_groups(folder / _TREES, {own.task: own.trees.arrays for own in task_models if own.trees})
    matchers = {own.task: vars(own.matcher) for own in task_models if own.matcher}
    _write_groups(folder / _MATCHERS, matchers)
    if matchers and (pretrained := task_models[0].encodings.pretrained):
        _write_groups(folder / _PRETRAINED, {_ENCODER: pretrained.changed})


def _write_groups(file: Path, groups: Mapping[str, Mapping[str, Tensor]]) -> None:
    if named := {f"{group}.{name}": tensor for group, own in groups.items() for name, tensor in own.items()}:
        with writing(file):
            HostTensors.of(named).write(file)


def _read_groups(file: Path) -> dict[str, dict[str, Tensor]]:
    found = dict[str, dict[str, Tensor]]()
    for name, tensor in (StoredTensors([file]) if file.exists() else {}).items():
        found.setdefault(name.partition(".")[0], {})[name.partition(".")[2]] = tensor
    return found


def load_tasks(folder: ModelFolder, device: Device) -> tuple[dict[str, TaskModel], Setup]:
    model, setup = _load_network(folder, device)
    trees, matchers, first = (_read_groups(folder.path / file) for file in (_TREES, _MATCHERS, _PRETRAINED))
    pretrained, task_models = None, {}
    if isinstance(model.encoder, PretrainedEncoder):
        pretrained = Pretrained(model.encoder, first.get(_ENCODER, {}))
    for name, task in setup.tasks.items():
        kind = task.schema.kind
        task_models[name] = TaskModel(
            Encodings(model, pretrained),
            name,
            task.policy,
            device,
            Trees(trees[name], kind == "several") if name in trees else None,
            (Prototypes if kind == "one" else Alignment)(**matchers[name]) if name in matchers else None,
        )
    return task_models, setup


def _load_network(folder: ModelFolder, device: Device) -> tuple[Decider, Setup]:
    setup, weights = read_setup(folder, Setup), folder.weights()
    schemas = {name: task.schema for name, task in setup.tasks.items()}
    code = {
        n: plugins.within(folder.path, t.state_encoder) for n, t in setup.tasks.items() if t.state_encoder
    }
    if code and not folder.trusted:
        raise InputError(
            f"This model runs its author's Python code ({', '.join(code.values())}). "
            "If you trust that, pass --trust-code, or trust_code=True to stoker.load."
        )
    lexicons = {
        name: Lexicon(*(weights[f"words.{key(name)}.{part}"].numpy() for part in ("terms.keys", "idf")))
        for name in schemas
        if f"words.{key(name)}.idf" in weights
    }

    def build() -> Decider:
        reads_text = any(schema.text for schema in schemas.values())
        encoder = rebuild_encoder(folder.path / _ENCODER, setup.max_tokens) if reads_text else None
        return Decider(schemas, encoder, lexicons, code)

    model = rebuilt(folder, build)
    prepack_weights(model.to(device.where).eval())
    return model, setup
