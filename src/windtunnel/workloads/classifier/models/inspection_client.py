"""Puts questions to `inspection_server`, which runs in another process because planning must not import torch."""

import atexit
import json
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from windtunnel.measure.probe import usable_cores
from windtunnel.system.environment import bytecode_environment, child_environment, fill_bytecode_cache
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project
from windtunnel.system.redaction import hide


class _ProcessEnded(BadInput):
    """The process ended without an answer."""


class _ServerProcess:
    def __init__(self, folder: Path, project: Project) -> None:
        fill_bytecode_cache(project, usable_cores())
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(
            [sys.executable, "-m", "windtunnel.workloads.classifier.models.inspection_server"],
            env=child_environment() | bytecode_environment(project),
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()
        if line := self.process.stdout.readline():
            return json.loads(line)
        status = self.process.wait()
        self.log.seek(0)
        last_line = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
        key, verb = (request["key"], "used") if "key" in request else ("model.name", "built")
        raise _ProcessEnded(
            f"{key} {request['name']} can't be {verb}: its process ended with status {status}. {hide(last_line)}"
        )

    def close(self) -> None:
        self.process.kill()
        with self.log, suppress(BrokenPipeError), self.process:
            pass


_shared: list[_ServerProcess] = []  # none or one
_lock = threading.Lock()


def ask_new_process(request: dict[str, Any], project: Project) -> Any:
    """In a new process: a user's code may change anything in it."""
    server = _ServerProcess(project.folder, project)
    try:
        return _answer(server.ask(request))
    finally:
        server.close()


def ask(request: dict[str, Any], project: Project) -> Any:
    """In one process for all the libraries' models, since importing them takes longer than any answer."""
    with _lock:
        if _shared:
            with suppress(_ProcessEnded):  # it leaves when it has been idle for long
                return _answer(_ask_shared(request))
        _shared.append(_ServerProcess(Path(__file__).parent, project))
        return _answer(_ask_shared(request))


@atexit.register
def stop_shared_process() -> None:
    while _shared:
        _shared.pop().close()


def _ask_shared(request: dict[str, Any]) -> dict[str, Any]:
    try:
        return _shared[0].ask(request)
    except BaseException:
        stop_shared_process()  # or the next question would get this one's answer
        raise


def _answer(reply: dict[str, Any]) -> Any:
    if "refusal" in reply:
        raise BadInput(hide(reply["refusal"]))
    return reply["answer"]
