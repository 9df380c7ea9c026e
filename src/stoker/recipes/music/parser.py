"""symusic in a process of its own, as a malformed file can crash it or keep it busy for good.

Each message, in either direction, is a length and then that many bytes.
"""

import contextlib
import io
import subprocess
import sys
import threading
import time
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Parsed = dict[str, NDArray[Any]]
_LONGEST_SECONDS = 30


class Malformed(Exception):
    """Why a file is no song."""


def _send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8) + message)
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes:
    size = int.from_bytes(head := stream.read(8))
    if len(head) < 8 or len(message := stream.read(size)) < size:
        raise EOFError
    return message


class Parser:
    # -P, or a random.py in the user's folder would be imported in place of Python's.
    command = (sys.executable, "-P", __file__)

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def parse(self, data: bytes) -> Parsed:
        """The file's events as arrays, in its own ticks."""
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        deadline = time.monotonic() + _LONGEST_SECONDS
        timer = threading.Timer(_LONGEST_SECONDS, process.kill)
        timer.start()
        try:
            _send(process.stdin, data)
            parsed = dict(np.load(io.BytesIO(_receive(process.stdout))))
        except (OSError, EOFError):
            self.close()
            slow = f"it takes over {_LONGEST_SECONDS} seconds to parse"
            raise Malformed(slow if time.monotonic() >= deadline else "it crashes the MIDI parser") from None
        finally:
            timer.cancel()
        if "error" in parsed:
            raise Malformed(f"it is not valid MIDI: {parsed['error']}")
        return parsed

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError), self._process as process:
                process.kill()
        self._process = None


def _arrays(data: bytes) -> Parsed:
    import symusic

    score = symusic.Score.from_midi(data, sanitize_data=True)
    tracks = [track for track in score.tracks if track.note_num()]
    notes = [np.empty((0, 5), np.int64)]
    for number, fields in enumerate(track.notes.numpy() for track in tracks):
        columns = [fields[name] for name in ("time", "duration", "pitch", "velocity")]
        notes.append(np.column_stack([np.full(len(columns[0]), number), *columns]))
    return {
        "ticks_a_quarter": np.array(score.tpq),
        "names": np.array([track.name for track in tracks], str),
        "programs": np.array([track.program for track in tracks]),
        "drums": np.array([track.is_drum for track in tracks]),
        "notes": np.concatenate(notes),
        "meters": np.array([(m.time, m.numerator, m.denominator) for m in score.time_signatures]).reshape(
            -1, 3
        ),
        "tempos": np.array([(tempo.time, tempo.mspq) for tempo in score.tempos]).reshape(-1, 2),
    }


def _serve() -> None:
    with contextlib.suppress(EOFError):
        while True:
            data, packed = _receive(sys.stdin.buffer), io.BytesIO()
            try:
                arrays: dict[str, Any] = _arrays(data)
            except Exception as error:  # symusic raises whatever its C++ code does
                arrays = {"error": np.array(" ".join(str(error).split())[:120])}
            np.savez(packed, **arrays)
            _send(sys.stdout.buffer, packed.getvalue())


if __name__ == "__main__":
    _serve()
