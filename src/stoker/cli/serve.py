"""The command that puts a model behind HTTP."""

import contextlib
import dataclasses
import datetime
import gc
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from stoker.cli.progress import say
from stoker.errors import InputError, StokerWarning
from stoker.kit.registry import find_recipe
from stoker.runs.buckets import is_url, refuse_url, shown
from stoker.serve.settings import Settings
from stoker.shipping.hub import located

if TYPE_CHECKING:
    from stoker.serve.app import Model
    from stoker.serve.server import Server


@dataclass(frozen=True)
class _Serve:
    """Answer HTTP requests with a model, or stand in for a hosted Jev API."""

    run: tyro.conf.Positional[Path | None] = None
    """A run or model folder, a run's URL, or a model's name on the hub. With --upstream, it is optional."""
    settings: Annotated[Settings, tyro.conf.arg(name="")] = field(default_factory=Settings)
    device: str = "auto"
    """cpu, mps, cuda or cuda:N."""
    trust_code: bool = False
    """Run the Python code that the model's author gave it, if it has any."""


def serve(arguments: list[str]) -> None:
    with opened(arguments) as server:
        # They are remarks on one caller's rows, such as a text that was cut, and would flood the output.
        warnings.simplefilter("ignore", StokerWarning)
        gc.freeze()  # or each full collection would walk through all of torch, while requests wait
        server.run()


@contextlib.contextmanager
def opened(arguments: list[str]) -> Iterator["Server"]:
    """The server of a command line, which listens and has yet to run."""
    parsed = tyro.cli(_Serve, args=arguments, prog="stoker serve")
    run, settings = parsed.run, parsed.settings
    if run is None and (settings.upstream is None or settings.max_error):
        raise InputError("Name a run to serve. Without one, --upstream URL --log FILE records its answers.")
    if run is not None and settings.upstream and not settings.max_error:
        raise InputError("Say how often the model may disagree with the upstream, as in --max-error 0.02.")
    refuse_url(settings.log or "")
    try:
        from stoker.serve.app import App
        from stoker.serve.server import Server, bound
    except ModuleNotFoundError as error:
        raise InputError(f'serve needs the module {error.name}. Run: pip install "stoker[serve]"') from error

    with bound(settings) as listener:
        app = App(_loaded(run, parsed.device, parsed.trust_code) if run else None, settings, say)
        server = Server(app, listener)
        if app.stand_in:
            say(app.stand_in.upstream.description)
        say(f"Serving on {server.url}, whose routes are listed at /docs")
        yield server


def _loaded(run: Path, device: str, trust_code: bool) -> "Model":
    from stoker.runs.model_folder import MANIFEST, open_model
    from stoker.serve.app import Model

    folder = dataclasses.replace(open_model(located(run)), trusted=trust_code)
    if folder.recipe is None:
        raise InputError(f"{shown(run)} holds your own model, which only your code can build and serve.")
    if (spec := find_recipe(folder.recipe)).serve is None:
        raise InputError(
            f"{shown(run)} holds a {folder.recipe} model, and that recipe has no lines of JSON to serve. "
            "Use stoker predict, or stoker.load in a server of your own."
        )
    place = run if is_url(run) else run.resolve()
    written = datetime.date.fromtimestamp((folder.path / MANIFEST).stat().st_mtime)
    name = place.parent.name if place.name == "model" else place.name
    return Model(spec.serve(spec.load(folder, device)), name, written.isoformat())
