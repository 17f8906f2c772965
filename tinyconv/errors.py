"""The exceptions that tinyconv raises."""


class Error(Exception):
    """The base of every tinyconv error."""


class GraphError(Error, ValueError):
    """A node, a graph or a compile option is invalid."""


class ParseError(GraphError):
    """Text is not valid IR. Lines and columns count from 1."""

    def __init__(self, problem: str, line: int, column: int) -> None:
        super().__init__(problem, line, column)
        self.problem = problem
        self.line = line
        self.column = column

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.problem}"


class FormatError(GraphError):
    """A `.tinyconv` file is cut short or damaged, or the file is of another kind."""


class InputError(Error, ValueError):
    """A program was called with the wrong arrays."""


class UnsupportedError(Error, NotImplementedError):
    """The request is valid, but tinyconv cannot compile it."""


class TargetError(Error, RuntimeError):
    """The target is unknown, or its code cannot run on this machine."""


class LimitError(Error, MemoryError):
    """The program would exceed a documented limit."""


class ScheduleError(Error):
    """A loop transform was asked for something that would change the result."""


class CompilerError(Error):
    """A pass produced invalid IR, or checked code left its buffers: a bug in that pass."""
