"""Runs scripts under one tool, each in a fresh process forked from one that has the tool imported."""

import contextlib
import gc
import multiprocessing
import os
import re
import resource
import shutil
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from peer_tools import OUTPUT, SCRIPT

TIMEOUT = 90
_context = multiprocessing.get_context("fork")


@dataclass
class Outcome:
    alarm: list[int] | None
    crash: str | None  # why the run ended badly, if it did so without an alarm
    wall: float
    cpu: float


class Runner:
    """Each tool has a server of its own, so that what one patches in torch does not reach the others."""

    def __init__(self, tool):
        self.tool = tool
        self._pipe, theirs = _context.Pipe()
        self._server = _context.Process(target=_serve, args=(tool, theirs))
        self._server.start()
        theirs.close()
        self.absent = self._pipe.recv()

    def run(self, case):
        self._pipe.send(case)
        outcome = self._pipe.recv()
        if self.tool.on_demand and outcome.alarm is not None:
            with _folder_for(case):
                try:
                    outcome.alarm = self.tool.ask()
                except Exception as error:
                    outcome.alarm, outcome.crash = None, repr(error)[:120]
        return outcome

    def close(self):
        self._server.kill()
        self._server.join()


def _serve(tool, pipe):
    try:
        tool.prepare()
    except ModuleNotFoundError as error:
        pipe.send(f"{error.name} is not installed")
        return
    gc.freeze()  # or each child's first collection would copy the whole heap
    pipe.send(None)
    while True:
        with _folder_for(pipe.recv()):
            pipe.send(_measure(tool))


@contextlib.contextmanager
def _folder_for(case):
    home = Path.cwd()
    with tempfile.TemporaryDirectory(prefix=case.stem) as folder:
        shutil.copy(case, Path(folder, SCRIPT))
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(home)


def _measure(tool):
    process = _context.Process(target=_child, args=(tool,))
    started, cpu = time.perf_counter(), _cpu_of_children()
    process.start()
    process.join(TIMEOUT)
    wall, late = time.perf_counter() - started, process.is_alive()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # with any ranks and data workers that it has left
    process.join()
    alarm, crash = tool.alarm(), None
    if alarm is None and process.exitcode:
        errors = re.findall(r"^\w*Error: .{,100}", OUTPUT.read_text(), re.MULTILINE)
        crash = "timed out" if late else errors[-1] if errors else f"exit status {process.exitcode}"
    return Outcome(alarm, crash, wall, _cpu_of_children() - cpu)


def _child(tool):
    os.setpgid(0, 0)
    multiprocessing.set_start_method(None, force=True)
    output = os.open(OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    tool.run()


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
