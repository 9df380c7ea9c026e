"""Real processes that start at once, as they fork from a server that has imported torch."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from stoker.kit.registry import BUILT_IN

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch.distributed.fsdp", "torch._dynamo", "pytest", "transformers.models.bert.modeling_bert"]
    + ["stoker.report.fitting", "stoker.cli.train", "stoker.cli.use", "hypothesis", "pandas"]
    + [f"stoker.recipes.{recipe}.train" for recipe in BUILT_IN]
)


def _main(function, arguments, output, environment, folder):
    gc.freeze()  # or one collection of all that the server imported would take half a second
    gc.set_threshold(50_000)
    os.setsid()
    os.environ.update(environment)
    os.chdir(folder)
    with Path(output).open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        function(*arguments)
    except Exception as error:
        traceback.print_exc()
        sys.exit(getattr(error, "exit_code", 1))


class Process:
    """`function(*arguments)`, as the leader of a new process group."""

    def __init__(self, function, *arguments, environment=(), folder="."):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        whole = {"STOKER_CACHE": os.environ["STOKER_CACHE"], **dict(environment)}
        details = function, arguments, self._output.name, whole, Path(folder).resolve()
        self._process = _context.Process(target=_main, args=details)
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return Path(self._output.name).read_text()

    @property
    def alive(self):
        return self._process.is_alive()

    def wait(self, seconds=120):
        """The exit code; -n if killed by signal n."""
        self._process.join(seconds)
        if self.alive:
            self._process.kill()
            raise AssertionError(f"the process hangs:\n{self.output}")
        return self._process.exitcode

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.alive or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def kill(self):
        self._process.kill()
        return self.wait()


def succeed(function, *arguments, **options):
    process = Process(function, *arguments, **options)
    assert process.wait() == 0, process.output
    return process


def _as_rank(meeting, rank, count, function, arguments):
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=count)
    function(*arguments)


def on_ranks(count, function, *arguments, environment=()):
    """Run `function` on gloo ranks that talk over the loopback device, and wait for them."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {**dict(environment), "WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            Process(
                _as_rank,
                *(Path(scratch) / "meeting", rank, count, function, arguments),
                environment={**shared, "RANK": str(rank)},
            )
            for rank in range(count)
        ]
        return [process.wait() for process in processes], "\n".join(p.output for p in processes)
