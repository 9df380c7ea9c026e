"""What a run takes from those before it: the columns of the --init model, and the rows that it trained on."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.decoding import decode
from stoker.inputs.grids import column_key
from stoker.inputs.tables import Table
from stoker.kit.launch import Launch
from stoker.kit.lineage import Lineage
from stoker.kit.stored import read_setup
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.schema import COLUMN_KINDS, ColumnKind, Roles
from stoker.recipes.decide.data.tasks import TaskSpec
from stoker.recipes.decide.model.stored import Setup
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import MANIFEST, open_model


@dataclass(frozen=True)
class Origin:
    """Of one task."""

    lineage: Lineage = field(default_factory=Lineage)
    new_data: bool = False
    roles: Roles | None = None
    """Those that the model of --init gave the columns."""
    format1: bool = False
    """Whether the run began in format 1, and so keeps that format's reading and split."""


def origins(launch: Launch, config: Config, tasks: Iterable[str]) -> dict[str, Origin]:
    if launch.began_in_format == 1:
        return dict.fromkeys(tasks, Origin(format1=True))
    run, tasks = RunFolder(launch.out), list(tasks)
    if run.has_begun():  # the folder of --init may be gone
        roles = _decoded(run.require_record()["config"].get("inherited", {}))
    else:
        roles = {} if config.init is None else _roles_of(config.init)
        roles = {name: roles.get(name) or _for_a_new_task(roles) for name in tasks if roles}
    return {name: Origin(launch.ancestors(config), config.new_data, roles.get(name)) for name in tasks}


def _for_a_new_task(roles: dict[str, Roles]) -> Roles:
    """A lone task may just have got a name. Of several, what any had to ignore stays ignored."""
    first, *others = roles.values()
    ignored = [name for own in roles.values() for name, kind in own.named.items() if kind == "ignore"]
    return Roles(dict.fromkeys(ignored, "ignore")) if others else first


def _decoded(recorded: dict[str, Any]) -> dict[str, Roles]:
    return {name: decode(Roles, roles, "run.json") for name, roles in recorded.items()}


def _roles_of(path: Path) -> dict[str, Roles]:
    """Of a run, one of its checkpoints, or a model folder."""
    path = path.expanduser().resolve()
    runs = (RunFolder(folder) for folder in (path, *path.parents[:2]))
    owners = (run for run in runs if path in (run.path, run.model) or path.parent == run.checkpoints)
    record = next(filter(None, (run.read_record() for run in owners)), {})
    settings = record["config"] if record.get("recipe") == "decide" else {}
    if "roles" in settings:
        return _decoded(settings["roles"])
    # A run of format 1 recorded only its flags.
    flags = {name: settings | own for name, own in settings.get("tasks", {}).items()}
    roles = {name: Roles(_named(own), group=own["group"], grid=own["grid"]) for name, own in flags.items()}
    if any((folder / MANIFEST).exists() for folder in (path, RunFolder(path).model)):
        folder = open_model(path)
        for name, task in read_setup(folder, Setup).tasks.items() if folder.recipe == "decide" else ():
            schema = task.schema
            inferred = {column: kind for kind in COLUMN_KINDS[:-1] for column in getattr(schema, kind)}
            known = roles.get(name, Roles(read_all=True))
            roles[name] = schema.roles or dataclasses.replace(known, inferred=inferred)
    return roles


def _named(settings: dict[str, Any]) -> dict[str, ColumnKind]:
    return {column: kind for kind in COLUMN_KINDS for column in settings[kind]}


def with_inherited(table: Table, spec: TaskSpec, roles: Roles, answers: Iterable[str]) -> TaskSpec:
    """With the flags of the --init run, for the columns that this table has and these settings leave open."""
    flagged = [*_named(vars(spec)), *answers, spec.group, spec.grid, spec.state]
    used = {column_key(name) for name in flagged if name}

    def is_open(name: str | None) -> bool:
        return name is not None and table.find(name) is not None and column_key(name) not in used

    changes: dict[str, Any] = {
        kind: (*getattr(spec, kind), *(c for c, own in roles.named.items() if own == kind and is_open(c)))
        for kind in COLUMN_KINDS
    }
    if is_open(roles.group):
        changes |= {"ignore": (*changes["ignore"], roles.group)} if spec.group else {"group": roles.group}
    cells = roles.grid_cells
    if spec.grid is None and (is_open(roles.grid) or (cells and all(map(is_open, cells)))):
        changes["grid"] = roles.grid
    return dataclasses.replace(spec, **changes, repeats=spec.repeats or roles.repeats)
