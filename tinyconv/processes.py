"""Starts the helper processes that share the work of compiling.

A helper is a new interpreter, since a fork is not safe beside other threads. It only ever does what
this process could do itself, with the same result. So one that fails costs only time.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar, cast

from tinyconv.cache import compiler_digest

WorkResult = TypeVar("WorkResult")


class Helpers(ExitStack):
    """Holds some helpers and the folder that they work in. Leaving a `with` ends all of them."""

    def __init__(self) -> None:
        super().__init__()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.folder = Path()

    def start(self, count: int, arguments: Sequence[str], path: Sequence[str]) -> None:
        """Runs `python *arguments FOLDER` up to `count` times. Those import only from `path`."""
        # Where Python is embedded, `sys.executable` is some other program.
        if not (count and Path(sys.executable or "").name.lower().startswith("python")):
            return
        with suppress(OSError):
            folder = tempfile.TemporaryDirectory(prefix="tinyconv-", ignore_cleanup_errors=True)
            self.folder = Path(self.enter_context(folder))
            settings = {"PYTHONPATH": os.pathsep.join(path), "TMPDIR": folder.name}
            for _ in range(count):
                process = subprocess.Popen(
                    [sys.executable, "-SP", *arguments, folder.name],  # -S makes it start sooner.
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | settings | {"OPENBLAS_NUM_THREADS": "1"},
                )
                self.processes.append(self.enter_context(process))
                self.callback(process.kill)

    def tell(self, line: str) -> None:
        """Writes a line to each helper that still runs."""
        for process in self.processes:
            if process.poll() is None:
                assert process.stdin
                with suppress(OSError):
                    process.stdin.write(f"{line}\n".encode())

    def wait(self) -> None:
        for process in self.processes:
            process.wait()


@contextmanager
def in_helper(work: Callable[[], WorkResult]) -> Iterator[Callable[[], WorkResult]]:
    """Has a helper call a pure function. The function yielded waits for its result.

    If the helper raises an error or a warning, `work` runs again here, where the user sees those.
    """
    with Helpers() as helpers:
        package = str(Path(__file__).parents[1])
        path = [*(entry for entry in sys.path if isinstance(entry, str)), package]
        helpers.start(1, ["-m", __name__], path)
        if helpers.processes:
            with suppress(Exception):  # Without the file, the helper fails.
                (helpers.folder / "work").write_bytes(pickle.dumps(work))
            helpers.tell(compiler_digest())

        def result() -> WorkResult:
            helpers.wait()
            if helpers.processes and helpers.processes[0].returncode == 0:
                with suppress(OSError):
                    return cast(WorkResult, pickle.loads((helpers.folder / "result").read_bytes()))
            return work()

        yield result


def _serve(folder: Path) -> None:
    """Does the work of `in_helper`, provided that this is the same tinyconv as its caller's."""
    if sys.stdin.readline().strip() == compiler_digest():
        work = pickle.loads((folder / "work").read_bytes())
        warnings.simplefilter("error")
        (folder / "result").write_bytes(pickle.dumps(work()))
        os._exit(0)  # Its caller is waiting, and a proper exit would first free all the IR.


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
