"""The `stoker` command, in this process or as the body of another."""

import contextlib
import csv
import io
import json
import sys
from dataclasses import dataclass

from stoker.cli import main


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def command(*arguments, code=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            found = main.run([str(argument) for argument in arguments])
        except SystemExit as leaving:
            found = leaving.code
    assert found == code, err.getvalue()
    return Done(found, out.getvalue(), err.getvalue())


def as_program(*arguments):
    sys.argv = ["stoker", *map(str, arguments)]
    main.main()


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def replayed(run, step, *flags):
    """The places of the step's rows, once the replay has come out exact."""
    found = json.loads(command("replay", run, "--step", step, *flags, "--json").out)
    assert found["exact"]
    return [row["place"] for row in found["rows"]]
