"""All that needs a GPU, in ten minutes and with no download: doctor, the CUDA tests, the demos and the speed.

A part that lacks a package is skipped. With --device cpu, the parts are rehearsed at a tiny size.
"""

import argparse
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECIPES = ("decide", "tag", "forecast", "distill", "music")
PAUSED = 75
# Of the whole time, the share by which a part has to end. The rest is for the report.
DOCTOR_BY, DEMOS_BY, SPEED_BY = 0.2, 0.6, 0.96
LACKS = re.compile(r"(?:No module named '|needs the module )(?!stoker|benchmarks|support|torch\b)(\w+)")
INTERRUPTED = threading.Event()


@dataclass(frozen=True)
class Done:
    name: str
    verdict: str
    seconds: float
    output: str


@dataclass(frozen=True)
class Session:
    device: str
    seconds: float
    scratch: Path
    started: float

    def python(self, name: str, by: float, *arguments: object, folder: Path = ROOT, ok: int = 0) -> Done:
        """Run a part, and print its output: all of it at once, as parts run side by side."""
        paths = filter(None, [ROOT / "src", ROOT, *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in paths)}
        environment |= {"HF_HUB_OFFLINE": "1", "STOKER_CACHE": str(self.scratch), "PYTHONUNBUFFERED": "1"}
        started = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            while (code := process.poll()) is None and time.monotonic() < self.started + by * self.seconds:
                if INTERRUPTED.wait(0.1):
                    break
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            log.seek(0)
            output = log.read()
        done = Done(name, _verdict(code, ok, output), time.monotonic() - started, output)
        print(
            f"\n=== {name}: {done.verdict}\n{'' if done.verdict.startswith('skipped') else output}",
            flush=True,
        )
        return done

    def doctor(self) -> Done:
        arguments = ["doctor", "--device", self.device, "--folder", self.scratch]
        return self.python("doctor", DOCTOR_BY, "-m", "stoker", *arguments)

    def tests(self, file: Path) -> list[Done]:
        """A file at a time, as another may import a package that is missing."""
        flags = ["-q", "-m", "gpu", "--tb=short", "--basetemp", tempfile.mkdtemp(dir=self.scratch)]
        return [self.python(file.name, DEMOS_BY, "-m", "pytest", *flags, file)]

    def demo(self, recipe: str) -> list[Done]:
        """And then the command that it suggests."""
        name, tiny = f"demo {recipe}", self.device == "cpu"
        arguments = ["demo", recipe, "--device", self.device, *["--stop-after", "2 steps"] * tiny]
        trained = self.python(
            name, DEMOS_BY, "-m", "stoker", *arguments, folder=self.scratch, ok=PAUSED * tiny
        )
        if (use := re.search("^Try it: stoker (.*)", trained.output, re.MULTILINE)) is None:
            return [trained]
        arguments = [*shlex.split(use[1]), "--device", self.device]
        if "--out" not in arguments:
            arguments += ["--out", f"{recipe}.jsonl"]
        name = f"{arguments[0]} {recipe}"
        return [trained, self.python(name, DEMOS_BY, "-m", "stoker", *arguments, folder=self.scratch)]

    def speed(self, name: str, rounds: int, *entries: str) -> Done:
        size = ["--steps", 1, "--rounds", 1] if self.device == "cpu" else ["--steps", 150, "--rounds", rounds]
        arguments = ["--device", self.device, *size, "--entries", *entries]
        return self.python(name, SPEED_BY, "-m", "benchmarks.speed.throughput", *arguments)


def _verdict(code: int | None, ok: int, output: str) -> str:
    if code == ok:
        return "ok"
    if code is None:
        return "FAILED: interrupted" if INTERRUPTED.is_set() else "FAILED: out of time"
    # With 1, pytest has run tests that failed, and Python has its reason in the last line.
    if lacking := LACKS.search("".join(output.strip().splitlines()[-1:]) if code == 1 else output):
        return f"skipped: there is no module {lacking[1]}"
    return f"FAILED: exit code {code}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=10)
    arguments = parser.parse_args()
    test_files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    for number in (signal.SIGINT, signal.SIGTERM):  # which do not reach the parts' own process groups
        signal.signal(number, lambda *_: INTERRUPTED.set())
    with tempfile.TemporaryDirectory(prefix="stoker-gpu-") as scratch:
        session = Session(arguments.device, 60 * arguments.minutes, Path(scratch), time.monotonic())
        parts = [session.doctor()]
        # These are not timed, so they share the device.
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
            pending = [pool.submit(session.tests, file) for file in test_files]
            pending += [pool.submit(session.demo, recipe) for recipe in RECIPES]
        parts += [done for future in pending for done in future.result()]
        parts.append(session.speed("speed", 3, "stoker", "stoker-nondeterministic", "hf-sdpa", "hf-eager"))
        if arguments.device != "cpu":  # last, as compiling may take all the time that is left
            parts.append(session.speed("speed, compiled", 1, "stoker", "hf-compiled", "states-compiled"))
    print("\n" + "\n".join(f"{done.name:<24}{done.seconds:>5.0f} s  {done.verdict}" for done in parts))
    verdicts = [done.verdict for done in parts]
    sys.exit("ok" not in verdicts or any(verdict.startswith("FAILED") for verdict in verdicts))


if __name__ == "__main__":
    main()
