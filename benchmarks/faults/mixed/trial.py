"""One run, with faults until it finishes. A fault counts only if the run was seen to meet it."""

import random
import signal
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from benchmarks.faults.mixed.damage import Damage, Target
from benchmarks.faults.mixed.jobs import STEPS, Job
from benchmarks.faults.mixed.machine import Machine

KILL, SIGNAL, FULL_DISK = "SIGKILL", "SIGTERM, SIGINT or SIGUSR1", "Full disk"
LOST_MACHINE, OUTAGE = "Lost machine", "Store outage"
_MOST_FAULTS = 25


@dataclass
class Outcome:
    hits: Counter[str] = field(default_factory=Counter)
    misses: int = 0
    result: Any = None
    """What `Machine.read_back` gave. None for a run that was lost."""
    started_over: bool = False
    """That gives the same bits, and still loses the run."""
    story: list[str] = field(default_factory=list)


class Trial:
    def __init__(self, machine: Machine, s3: Any, job: Job, out: str, data: str, seed: int) -> None:
        self._machine, self._job, self._out, self._data = machine, job, out, data
        self._chance, self._in_bucket = random.Random(seed), out.startswith("s3://")
        self._damage, self._outcome = Damage(s3, self._chance), Outcome()
        self._awaited: list[tuple[str, str]] = []
        """Faults that count once the machine's output has a certain text."""
        self._lines_seen = self._faults = 0
        self._startup_seconds = 0.3
        machine.wipe()

    def undisturbed(self) -> Outcome:
        """One start may fail, as it may be the first to find some damage. If two do, the run is lost."""
        for _ in range(2):
            self._start()
            if self._end() == 0:
                self._outcome.result = self._machine.read_back(self._out)
                self._tell()
                break
        self._outcome.misses = self._faults - self._outcome.hits.total()
        return self._outcome

    def with_all_faults(self) -> Outcome:
        for _ in range(_MOST_FAULTS):
            self._start()
            while self._machine.running:
                self._wait_for_a_moment()
                self._strike()
            if self._end() == 0 and self._chance.random() < 0.5:
                break
        return self.undisturbed()

    def without_the_only_copy(self) -> Outcome:
        """One fault: damage to the best checkpoint or to a rollback target, with or without a kill."""
        machine = self._machine
        self._start()
        while machine.running and not self._faults:
            self._wait_for_a_moment()
            machine.freeze()
            if targets := self._damage.on_disk(machine.folder, relied_on=True):
                self._inflict(targets)
            machine.send(signal.SIGKILL if targets and self._chance.random() < 0.5 else signal.SIGCONT)
        self._end()
        return self.undisturbed()

    def _start(self) -> None:
        self._had_progress = self._damage.has_progress(self._machine.folder, self._out)
        self._machine.train(self._job, self._out, self._data)
        self._lines_seen, self._started = 0, time.monotonic()

    def _end(self) -> int:
        code = self._machine.finish()
        self._outcome.started_over |= self._had_progress and "@event start" in self._machine.lines
        self._count_hits()
        self._awaited = [(kind, text) for kind, text in self._awaited if kind not in (FULL_DISK, OUTAGE)]
        self._machine.link.cut(0, hangs=False)
        self._tell()
        return code

    def _tell(self) -> None:
        lines = self._machine.lines
        events = [line.split()[1] for line in lines if line.startswith("@event")]
        said = [line for line in lines if not line.startswith(("@event", "@read", "@weight", "@dropped"))]
        self._outcome.story += [*said, f"-- exit {[*self._machine.codes.values()]} after {Counter(events)}"]

    def _wait_for_a_moment(self) -> None:
        """During the start, a little after some later event, or during the finish."""
        machine, chance, start = self._machine, self._chance, len(self._machine.lines)

        def events() -> list[str]:
            return [line for line in machine.lines[start:] if line.startswith("@event")]

        if not start:
            if chance.random() < 0.2:
                machine.listen(chance.uniform(0, self._startup_seconds))
                return
            machine.listen(1e3, lambda: bool(events()))
            self._startup_seconds = time.monotonic() - self._started
        count = chance.randrange(STEPS)
        machine.listen(1e3, lambda: len(events()) >= count or "@event stage_end" in events())
        machine.listen(chance.uniform(0, 0.2 if "@event stage_end" in events() else 0.02))

    def _strike(self) -> None:
        machine, chance = self._machine, self._chance
        kinds = [KILL, SIGNAL, SIGNAL, FULL_DISK, FULL_DISK, "disk", "disk", "disk"]
        kind = chance.choice(kinds + [LOST_MACHINE, *[OUTAGE, "bucket"] * 4] * self._in_bucket)
        if kind in ("disk", "bucket"):
            machine.freeze()
            on_disk = kind == "disk"
            targets = self._damage.on_disk(machine.folder) if on_disk else self._damage.in_bucket(self._out)
            # A start that is loading has checked its checkpoint, and would not do so again.
            goes_on = any(line.startswith("@event train") for line in machine.lines) and chance.random() < 0.5
            if not targets or (not self._inflict(targets).needs_restart and goes_on):
                machine.send(signal.SIGCONT)
                return
            kind = KILL if on_disk else LOST_MACHINE
        if not machine.running and kind != LOST_MACHINE:
            return
        self._faults += 1
        self._outcome.story.append(f"== {kind}")
        if kind == OUTAGE:
            self._expect(kind, "@dropped")
            machine.link.cut(chance.uniform(0.1, 4), hangs=chance.random() < 0.3)
            machine.listen(4 * (chance.random() < 0.5), lambda: not machine.link.is_cut)
        elif kind == FULL_DISK:
            if self._job.ranks > 1:  # they meet through a file, which is no part of the run
                machine.listen(1e3, lambda: any(line.startswith("@event") for line in machine.lines))
            self._expect(kind, "File too large")
            machine.limit_files(chance.choice([0, chance.randrange(1000), chance.randrange(8000)]))
            machine.finish()
        else:
            stop = chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
            machine.send(number := stop if kind == SIGNAL else signal.SIGKILL)
            self._outcome.hits[kind] += machine.finish() in (-number, 128 + number) or kind == LOST_MACHINE
        if kind == LOST_MACHINE:
            self._count_hits()
            self._awaited = [one for one in self._awaited if str(machine.folder) not in one[1]]
            machine.wipe()

    def _inflict(self, targets: list[Target]) -> Target:
        [target] = self._chance.choices(targets, [target.weight for target in targets])
        self._expect(target.kind, f"@read {target.place}")
        self._damage.inflict(target.place)
        self._faults += 1
        self._outcome.story.append(f"== {target.kind}: {target.place}")
        return target

    def _expect(self, kind: str, text: str) -> None:
        self._count_hits()
        self._awaited = [*(one for one in self._awaited if one[1] != text), (kind, text)]

    def _count_hits(self) -> None:
        self._machine.hear()
        heard, self._lines_seen = "\n".join(self._machine.lines[self._lines_seen :]), len(self._machine.lines)
        self._outcome.hits.update(kind for kind, text in self._awaited if text in heard)
        self._awaited = [(kind, text) for kind, text in self._awaited if text not in heard]
