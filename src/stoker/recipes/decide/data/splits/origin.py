"""What a run takes from those before it: the columns of the --init model, and the rows that it trained on."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from stoker.decoding import decode
from stoker.inputs.grids import column_key
from stoker.inputs.tables import Table
from stoker.kit.launch import Launch
from stoker.kit.lineage import Lineage
from stoker.kit.parent import Parent
from stoker.kit.stored import read_setup
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.schema import COLUMN_KINDS, ColumnKind, Roles
from stoker.recipes.decide.data.tasks import TaskSpec
from stoker.recipes.decide.model.stored import Setup
from stoker.runs.folder import RunFolder


@dataclass(frozen=True)
class Origin:
    """What one task inherits."""

    lineage: Lineage = field(default_factory=Lineage)
    new_data: bool = False
    roles: Roles | None = None
    """The columns' roles in the model of --init."""
    format1: bool = False
    """Whether the run began in format 1, and so keeps that format's reading and split."""


def origins(launch: Launch, config: Config, tasks: Iterable[str]) -> dict[str, Origin]:
    if launch.began_in_format == 1:
        return dict.fromkeys(tasks, Origin(format1=True))
    run, tasks = RunFolder(launch.out), list(tasks)
    if run.has_begun():  # the folder of --init may be gone
        roles = _decoded(run.require_record()["config"].get("inherited", {}))
    else:
        roles = {} if config.init is None else _roles_of(Parent(config.init, launch.recipe))
        roles = {name: roles.get(name) or _for_a_new_task(roles) for name in tasks if roles}
    return {name: Origin(launch.ancestors(config), config.new_data, roles.get(name)) for name in tasks}


def _for_a_new_task(roles: dict[str, Roles]) -> Roles:
    """A parent's only task may just have been renamed. Of several, what any ignored stays ignored."""
    first, *others = roles.values()
    ignored = [name for own in roles.values() for name, kind in own.named.items() if kind == "ignore"]
    return Roles(dict.fromkeys(ignored, "ignore")) if others else first


def _decoded(recorded: dict[str, Any]) -> dict[str, Roles]:
    return {name: decode(Roles, roles, "run.json") for name, roles in recorded.items()}


def _roles_of(parent: Parent) -> dict[str, Roles]:
    settings = parent.record().get("config", {})
    if "roles" in settings:
        return _decoded(settings["roles"])
    # A run of format 1 recorded only its flags.
    flags = {name: settings | own for name, own in settings.get("tasks", {}).items()}
    roles = {name: Roles(_named(own), group=own["group"], grid=own["grid"]) for name, own in flags.items()}
    if folder := parent.model():
        for name, task in read_setup(folder, Setup).tasks.items():
            schema = task.schema
            inferred = {column: kind for kind in COLUMN_KINDS[:-1] for column in getattr(schema, kind)}
            known = roles.get(name, Roles(read_all=True))
            roles[name] = schema.roles or dataclasses.replace(known, inferred=inferred)
    return roles


def _named(settings: dict[str, Any]) -> dict[str, ColumnKind]:
    return {column: kind for kind in COLUMN_KINDS for column in settings[kind]}


def with_inherited(table: Table, spec: TaskSpec, roles: Roles, answers: Iterable[str]) -> TaskSpec:
    """Apply the flags of the --init run to the columns that this table has and these settings leave open."""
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
