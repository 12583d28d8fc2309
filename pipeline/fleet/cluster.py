"""Start or join Ray, learn what its nodes offer, and say which of them may run a job."""

from __future__ import annotations

import logging
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pipeline.config.release import Target
from pipeline.console import warn
from pipeline.errors import PipelineError, require, summary
from pipeline.fleet import worker
from pipeline.project import targets
from pipeline.runtime import cuda
from pipeline.workflow.host import Description
from pipeline.workflow.key import Key

_A_LITTLE = 0.001  # of a resource: enough to be placed by it, or to see a GPU
_CONNECT_SECONDS, _ANSWER_SECONDS = 10, 120


@contextmanager
def connected(address: str | None, jobs: int | None, wanted: Iterable[Target]) -> Iterator[Any]:
    """Yield the `ray` module. Its settings are read as it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every system, this binds Ray to loopback
    ray = require("ray", "fleet")
    own: dict[str, Any] = {"address": "local", "include_dashboard": False, "num_cpus": jobs}
    if not address:  # Ray misses some GPUs, such as a Jetson's, and knows nothing of the targets' own resources
        here = cuda.find_gpu()
        names = [name for target in wanted if targets.is_here(target.gpu, here) for name in resources_of(target)]
        own |= {"num_gpus": cuda.count(), "resources": dict.fromkeys(names, 1)}
    try:
        if found := re.fullmatch(r"(?:ray://)?\[?(.+?)\]?:(\d+)", address or ""):  # Ray would try it for minutes
            socket.create_connection((found[1], int(found[2])), _CONNECT_SECONDS).close()
        ray.init(**({"address": address} if address else own), log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        what = f"cannot be joined at {address}. Check the address with `ray status`" if address else "does not start"
        raise PipelineError(f"Ray {what}: {summary(error, 3)}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def resources_of(target: Target | None) -> dict[str, float]:
    names = (target.accelerator and f"accelerator_type:{target.accelerator}", target.resource) if target else ()
    return {name: _A_LITTLE for name in names if name}


def on_nodes(ids: list[str]) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": f"in({','.join(ids)})"}}


@dataclass(frozen=True)
class Node:
    resources: Mapping[str, float]
    found: Description

    def serves(self, target: Target) -> bool:
        return resources_of(target).keys() <= self.resources.keys() and targets.is_here(target.gpu, self.found.gpu)

    def can_run(self, key: Key) -> bool:
        has = all(version and self.found.libraries.get(name) == version for name, version in key.libraries.items())
        counted = "GPU" in self.resources or not (key.gpu or key.settings.target)
        return has and counted and key.gpu in (None, self.found.gpu)


class Nodes:
    """The living nodes whose toolchain is ours. One that merely lacks a library gets the jobs that need none of it."""

    def __init__(
        self, ray: Any, here: Description, compared: set[str], wanted: Mapping[str, Target], local: bool
    ) -> None:
        self.local = local
        self._ray, self._here, self._compared, self._wanted = ray, here, compared, wanted
        self._describe = ray.remote(max_calls=1)(worker.describe)  # its process has started CUDA
        self._seen: set[str] = set()
        self._accepted: dict[str, Node] = {}

    def refresh(self) -> None:
        living = {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}
        self._accepted = {name: node for name, node in self._accepted.items() if name in living}
        task = self._describe
        asked = {
            name: task.options(
                num_cpus=0, num_gpus=_A_LITTLE * bool(node["Resources"].get("GPU")), **on_nodes([name])
            ).remote()
            for name, node in living.items()
            if name not in self._seen
        }
        self._seen |= asked.keys()
        deadline = time.monotonic() + _ANSWER_SECONDS
        for name, answer in asked.items():
            try:
                found = self._ray.get(answer, timeout=max(deadline - time.monotonic(), 1))
                node = Node(living[name]["Resources"], found)
                fault = self._difference(found)
            except self._ray.exceptions.RayError as error:
                self._ray.cancel(answer)
                fault = f"trt-pipeline does not answer there ({str(error).strip().splitlines()[-1]}). Install it"
            where = f"The worker {living[name]['NodeManagerHostname']} ({name[:8]})"
            if fault:
                warn(f"{where} is refused: {fault}.")
                continue
            self._accepted[name] = node
            for title, target in self._wanted.items():
                if (
                    resources_of(target)
                    and resources_of(target).keys() <= node.resources.keys()
                    and not node.serves(target)
                ):
                    has = found.gpu.name if found.gpu else "no GPU"
                    warn(f"{where} is refused for the target {title}: it has {has}, and not {target.gpu}.")

    def _difference(self, found: Description) -> str | None:
        if found.code != self._here.code:
            return "it has another trt-pipeline. Install the same one there"
        ours, theirs = self._here.libraries, found.libraries
        other = [name for name in sorted(self._compared & ours.keys() & theirs.keys()) if ours[name] != theirs[name]]
        listed = ", ".join(f"{name} is {theirs[name]} there and {ours[name]} here" for name in other)
        return f"its toolchain differs: {listed}. Install the same versions" if other else None

    def of_target(self, target: Target) -> Description | None:
        return next((node.found for node in self._accepted.values() if node.serves(target)), None)

    def able(self, key: Key, target: Target | None) -> list[str]:
        """Return the nodes that can run a job as it was planned."""
        nodes = self._accepted.items()
        return [name for name, node in nodes if node.can_run(key) and (not target or node.serves(target))]

    def await_targets(self, wanted: list[Target], seconds: float) -> None:
        """Ask for each target's resources, which lets an autoscaler start a worker, and wait a while for them."""
        task, deadline = self._describe, time.monotonic() + seconds
        asked = [task.options(num_gpus=_A_LITTLE, resources=resources_of(target)).remote() for target in wanted]
        while time.monotonic() < deadline and not all(map(self.of_target, wanted)):
            time.sleep(1)
            self.refresh()
        for request in asked:
            self._ray.cancel(request)
