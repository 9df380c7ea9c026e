"""A child process for each rank. The doctor itself never computes on the device, which may crash or hang."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from stoker.engine.hardware.ranks import Ranks

_POLL_SECONDS = 0.05


def run_children(ranks: Ranks, arguments: Sequence[str], deadline: float) -> str | None:
    """Run `python *arguments` until all have succeeded. Otherwise end them, and return why."""
    # The children meet in the store that their parents met in, whoever hosts it.
    environment = os.environ | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, *arguments]
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
        try:
            while True:
                states = ranks.gather((child.poll(), time.monotonic() > deadline))
                codes = [code for code, _ in states]
                if any(codes) or None not in codes:
                    break
                if any(late for _, late in states):
                    return _hang(ranks)
                time.sleep(_POLL_SECONDS)
        finally:
            child.kill()
            child.wait()
        output.seek(0)
        last_lines = ranks.gather(_last_line(output.read().decode(errors="replace")))
    for rank, code in enumerate(codes):
        if code:
            how = f"by {signal.Signals(-code).name}" if code < 0 else f"with: {last_lines[rank]}"
            return f"{f'Rank {rank}' if ranks.count > 1 else 'It'} ended {how}"
    return None


def _last_line(output: str) -> str:
    """That of the error, which a traceback or a library's advice may surround."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if "Error: " in line or line.startswith("error: ")]
    return (errors or lines or ["no message"])[-1]


def _hang(ranks: Ranks) -> str:
    advice = " Check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME." * (ranks.count > 1)
    return f"It did not end in time: the device or the disk hangs, or the machine is overloaded.{advice}"
