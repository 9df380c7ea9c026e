"""The commands that train: train, resume and demo."""

import argparse
import contextlib
import dataclasses
import json
import os
import shlex
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from stoker.cli import chain
from stoker.cli.overwriting import refuse_training_into_inputs
from stoker.cli.progress import Progress, say
from stoker.decoding import decode_fields
from stoker.engine.safety.stop import start_time
from stoker.engine.settings import Runtime
from stoker.errors import InputError, suggest
from stoker.inputs.patterns import joined, resolved
from stoker.inputs.text import read_toml
from stoker.kit.config import ENCODERS, TrainConfig
from stoker.kit.launch import Launch
from stoker.kit.recorded import recorded_command
from stoker.kit.registry import describe_recipes, find_recipe, recipes
from stoker.kit.spec import RecipeSpec
from stoker.report.scores import format_scores
from stoker.runs.buckets import Bucket, is_url, refuse_url, shown
from stoker.runs.files import to_json, writing
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.reader import glance

_Flat = tyro.conf.arg(name="")


@dataclass(frozen=True)
class _Train:
    """Train a recipe on your files. Repeating the command resumes the run."""

    data: tyro.conf.Positional[Path]
    """The training data."""
    out: Path
    """The run folder, or a URL such as s3://bucket/runs/mine."""
    config: Path | None = None
    """A TOML file of settings, named as the flags are. Flags win over it."""
    preset: str | None = None
    """A named set of settings. The file and the flags win over it."""
    extend: bool = False
    """Allow more steps or a larger budget than the run was started with."""


@dataclass(frozen=True)
class _Resume:
    """Go on with a run, with the settings that it was last started with."""

    run: tyro.conf.Positional[Path]
    """The run folder, or its URL."""
    steps: int | None = None
    """With --extend: the new number of steps, over all stages."""
    budget: str | None = None
    """With --extend: the new time for the whole run."""
    extend: bool = False
    """Allow more steps or a larger budget than the run was started with."""
    runtime: Annotated[Runtime, _Flat] = field(default_factory=Runtime)


@dataclass(frozen=True)
class _Demo:
    """Train on built-in data, with no download."""

    recipe: tyro.conf.Positional[str] = "decide"
    """The recipe to show."""
    out: Path | None = None
    """The run folder. By default runs/demo-RECIPE."""
    runtime: Annotated[Runtime, _Flat] = field(default_factory=Runtime)


def train(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print("usage: stoker train RECIPE DATA --out RUN\n")
        print("recipes (stoker train RECIPE --help lists the flags):")
        print(describe_recipes())
        return
    if not arguments:
        raise InputError(f"Name a recipe: {', '.join(recipes())}.")
    recipe, *rest = arguments
    spec = find_recipe(recipe)
    settings, runtime = _defaults(spec, rest)
    command: Any = dataclasses.make_dataclass(
        "Train",
        [
            ("settings", Annotated[spec.config, _Flat], field(default=settings)),
            ("runtime", Annotated[Runtime, _Flat], field(default=runtime)),
        ],
        bases=(_Train,),
        frozen=True,
    )
    parsed = tyro.cli(command, args=rest, prog=f"stoker train {recipe}", description=_Train.__doc__)
    launch(recipe, parsed.settings, parsed.data, parsed.out, parsed.runtime, parsed.extend)


def _defaults(spec: RecipeSpec[TrainConfig, Any], arguments: list[str]) -> tuple[TrainConfig, Runtime]:
    """The recipe's defaults under the preset and the settings file, which the flags then override."""
    peek = argparse.ArgumentParser(prog="stoker train", add_help=False, allow_abbrev=False)
    for flag in ("--config", "--preset", "--steps", "--budget"):
        peek.add_argument(flag)
    early, _ = peek.parse_known_args(arguments)
    if early.preset is not None and early.preset not in spec.presets:
        raise InputError(f'There is no preset "{early.preset}". {suggest(early.preset, spec.presets)}')
    values = dict(spec.presets.get(early.preset, {}))
    runtime_names = [field.name for field in dataclasses.fields(Runtime)]
    runtime = {name: values.pop(name) for name in runtime_names if name in values}
    if early.config is not None:
        path = Path(early.config)
        given = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
        known = [field.name for field in dataclasses.fields(spec.config)] + runtime_names
        for key in given.keys() - set(known):
            raise InputError(f'{path}: unknown key "{key}". {suggest(key, known)}')
        runtime |= decode_fields(Runtime, {k: given.pop(k) for k in runtime_names if k in given}, str(path))
        for key, value in decode_fields(spec.config, given, str(path)).items():
            values[key] = joined(path.parent, value) if isinstance(value, Path) else value
            if key in ENCODERS and isinstance(value, str) and _is_model(path.parent / value):
                values[key] = str(path.parent / value)
    if early.steps or early.budget:  # either flag replaces the file's length, of whichever kind
        values.update(steps=None, budget=None)
    return spec.config(**values), Runtime(**runtime)


def _is_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("config.json", "run.json", "stoker.json"))


def resume(arguments: list[str]) -> None:
    run = tyro.cli(_Resume, args=arguments, prog="stoker resume").run

    def recorded(folder: RunFolder) -> tuple[str, TrainConfig, Path, _Resume]:
        record = folder.require_record()
        if "settings" not in record["command"]:
            raise InputError(
                f"{shown(run)} was started by your own script. Run that script again to resume it."
            )
        settings, data, runtime = recorded_command(folder)
        parsed = tyro.cli(_Resume, args=arguments, default=_Resume(run, runtime=runtime))
        if parsed.steps is not None or parsed.budget is not None:
            settings = dataclasses.replace(settings, steps=parsed.steps, budget=parsed.budget)
        return record["recipe"], settings, data, parsed

    if encoder_run := chain.paused_encoder(run):
        recipe, settings, data, parsed = recorded(encoder_run)
        settings = settings if parsed.budget else chain.as_commanded(settings)
        launch(recipe, settings, data, run.expanduser(), parsed.runtime, parsed.extend)
        return
    with _working_folder(run.expanduser(), recorded(glance(run))[-1].runtime) as folder:
        # Again, as this machine's copy may be newer than what the bucket has.
        recipe, settings, data, parsed = recorded(RunFolder(folder))
        own = RunFolder(folder).require_record().get("fork")
        fork = own and (Path(own["run"]), own["step"])
        summary = _train_in(folder, recipe, settings, data, parsed.runtime, parsed.extend, fork)
    _show(summary, run.expanduser(), folder)


def demo(arguments: list[str]) -> None:
    from stoker.inputs.cache import cache_folder

    parsed = tyro.cli(_Demo, args=arguments, prog="stoker demo")
    spec, folder = find_recipe(parsed.recipe), cache_folder() / f"demo-{parsed.recipe}"
    if spec.demo is None:
        raise InputError(f"The recipe {parsed.recipe} has no demo.")
    _say(f"Demo: {spec.demo.about}")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        data, values, example = spec.demo.write(folder)
    settings = spec.config(**values)
    out = parsed.out or Path("runs", f"demo-{parsed.recipe}")
    launch(parsed.recipe, settings, data, out, parsed.runtime, extend=False)
    _say(
        f"Try it: stoker {spec.demo.then.format(run=shlex.quote(shown(out)), file=shlex.quote(str(example)))}"
    )


def _say(note: str) -> None:
    if _is_first_rank():
        say(note)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def launch(
    recipe: str,
    settings: TrainConfig,
    data: Path,
    out: Path,
    runtime: Runtime,
    extend: bool,
    fork: tuple[Path, int] | None = None,
) -> None:
    for name, path in {"data": data, **settings.paths()}.items():
        if is_url(path) and (name == "init" or find_recipe(recipe).reads_urls):
            Bucket(path)
        else:
            refuse_url(path)
    find_teacher = find_recipe(recipe).teacher_run
    if find_teacher and fork is None and (teacher := find_teacher(settings)):
        _launch_chain(chain.Link(recipe, settings, data, out), teacher, runtime, extend)
        return
    with _working_folder(out, runtime) as folder:
        summary = _train_in(folder, recipe, settings, data, runtime, extend, fork)
    _show(summary, out, folder)


def _launch_chain(asked: chain.Link, teacher_path: Path, runtime: Runtime, extend: bool) -> None:
    from stoker.kit.teaching import TeacherRun

    teacher, out, started = TeacherRun.at(teacher_path), asked.out, start_time()
    links = chain.links(asked, teacher, extend)
    for number, link in enumerate(links, 1):
        _say(f"Run {number} of 2: {link.recipe}, in {link.out}")
        summary = _train_in(link.out, link.recipe, link.settings, link.data, runtime, extend, None, started)
        started = time.monotonic()
    _show(summary, out, out)


def _working_folder(out: Path, runtime: Runtime) -> contextlib.AbstractContextManager[Path]:
    """A recipe looks into its run before it calls `fit`, so a run in a bucket has to be here by then."""
    if not is_url(out):
        return contextlib.nullcontext(out)  # without waiting for torch
    from stoker.engine.resume.bucket import working_folder

    return working_folder(out, runtime)


def _train_in(
    folder: Path,
    recipe: str,
    settings: TrainConfig,
    data: Path,
    runtime: Runtime,
    extend: bool,
    fork: tuple[Path, int] | None,
    started: float | None = None,
) -> dict[str, Any]:
    given = {f"--{name}": path for name, path in settings.paths().items()}
    refuse_training_into_inputs(folder, {"the training data": data, **given})
    absolute = {name: shown(resolved(path)) for name, path in settings.paths().items()}
    command = {
        "data": shown(resolved(data)),
        "out": folder.resolve(),
        "settings": dataclasses.asdict(settings) | absolute,
        "runtime": dataclasses.asdict(runtime),
    }
    recorded = json.loads(to_json(command))
    if fork is not None:
        from stoker.engine.fork.for_recipes import borrow_early

        borrow_early(folder, fork, runtime, recorded)
    started = started or start_time()
    start = Launch(recipe, data, folder, runtime, extend, recorded, Progress(), _say, started, fork=fork)
    return find_recipe(recipe).train(settings, start).summary


def _show(summary: dict[str, Any], out: Path, folder: Path) -> None:
    if _is_first_rank():
        print(format_scores(summary))
        if is_url(out):
            say(f"The run is in {shown(out)}, and a copy of its report in {folder / 'report.html'}")
        else:
            say(f"The model is in {out / 'model'}, and its report in {out / 'report.html'}")
