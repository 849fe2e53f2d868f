"""An object in a process of its own.

So no contender inherits another's global settings, compiled code, heap or scratch memory, and one
that crashes or never finishes compiling costs only its own result.
"""

import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.steps.task import UnavailableError

PRELOADED = ["benchmarks.steps.contenders", "benchmarks.steps.runner", "torch._dynamo"]
MAX_REASON_LENGTH = 160


class WorkerError(Exception):
    """Its text goes into the report."""


def _reason(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:MAX_REASON_LENGTH]
    if isinstance(error, ImportError | UnavailableError):
        return f"unavailable: {text}"
    return f"failed: {type(error).__name__}: {text}"


def _serve(connection: Connection, log: Path, make: Callable[..., Any], *args: Any) -> None:
    os.setpgid(0, 0)  # so that its compilers end with it
    gc.freeze()  # collecting what was inherited would copy all its pages
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    held = None
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            held = held or make(*args)
            connection.send((None, getattr(held, method)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            connection.send((_reason(error), None))


class Worker:
    """Holds `make(*args)`. What it prints goes to `log`, and a call may take `patience` seconds."""

    def __init__(self, log: Path, patience: float, make: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.patience = patience
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, log, make, *args), daemon=True)
        self.process.start()
        theirs.close()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self.connection.send((method, arguments))
            if not self.connection.poll(self.patience):
                self._stop()
                raise WorkerError(f"failed: unfinished after {self.patience:g} s (--patience)")
            reason, result = self.connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError("failed: its process died") from None
        if reason:
            raise WorkerError(reason)
        return result

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self.connection.close()

    def _stop(self) -> None:
        if self.process.pid is not None and self.process.is_alive():
            try:
                os.killpg(self.process.pid, signal.SIGKILL)
            except ProcessLookupError:  # it has not made its group yet
                self.process.kill()
        self.process.join()
