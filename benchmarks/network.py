"""Nodes in network namespaces of this machine. It needs `ip`, `tc` and the right to use them."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

INTERFACE = "wire"


class Node(NamedTuple):
    prefix: list[str]  # of a command that runs there
    address: str
    interface: str = INTERFACE


@contextmanager
def two_nodes(bits_per_second: float | None = None) -> Iterator[list[Node]]:
    """They are joined by one link, which carries so much each way."""
    names = [f"distkge{os.getpid()}{side}" for side in "ab"]
    nodes = [Node(["ip", "netns", "exec", x], f"10.77.0.{i}") for i, x in enumerate(names, 1)]
    steps = [f"ip netns add {name}" for name in names]
    steps += [f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for name, node in zip(names, nodes, strict=True):
        steps += [f"ip -n {name} addr add {node.address}/24 dev wire"]
        steps += [f"ip -n {name} link set {link} up" for link in ("wire", "lo")]
        if bits_per_second:
            limit = f"tbf rate {bits_per_second:.0f}bit burst 64kb latency 200ms"
            steps += [f"tc -n {name} qdisc add dev wire root {limit}"]
    try:
        for step in steps:
            subprocess.run(step.split(), check=True)
        yield nodes
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)
