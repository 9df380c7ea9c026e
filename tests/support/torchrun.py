"""Two ranks under real torchrun agents, which talk over the loopback device."""

import os
import signal
import socket
import sys
from pathlib import Path

from support.processes import Process

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def _agent(arguments):
    from torch.distributed.run import main

    main(arguments)


def torchrun(*arguments, nodes=1):
    """All that they print, once they have succeeded."""
    flags = ["--nnodes", nodes, "--nproc-per-node", 2 // nodes, "--local-addr", "127.0.0.1"]
    flags += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "test"]
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": LOOPBACK}
    words = [str(word) for word in (*flags, *arguments)]
    agents = [Process(_agent, words, environment=environment) for _ in range(nodes)]
    try:
        agents[0].until(lambda: not agents[0].alive, seconds=180)
        codes = [agent.wait() for agent in agents]
    finally:
        for agent in agents:
            if agent.alive:
                os.kill(agent.pid, signal.SIGTERM)  # which it passes on to its ranks
    output = "\n".join(agent.output for agent in agents)
    assert codes == [0] * nodes, output
    return output
