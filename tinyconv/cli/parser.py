"""Defines the command line: the commands, and the groups of arguments that they share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from tinyconv.cli import commands

FAILURE = 2  # the exit status of any error


class _OneLineParser(ArgumentParser):
    """Reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(FAILURE, f"tinyconv: error: {message} (see {self.prog} --help)\n")


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    """Returns the options of a command line. `action` is the function in `commands` to call."""
    parser = _build_parser()
    # argparse leaves over any positional argument that follows an option. Those are input files.
    options, rest = parser.parse_known_args(argv)
    if any(item.startswith("-") for item in rest) or (rest and not options.takes_arrays):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.arrays += rest
    if len(getattr(options, "archs", ())) > 1 and options.command != "compile":
        parser.error("only compile takes more than one --arch")
    return options


def _build_parser() -> ArgumentParser:
    parser = _OneLineParser(prog="tinyconv", description="Compile a convolutional network.")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(action: Callable[..., int], *groups: Callable[..., None]) -> ArgumentParser:
        """Adds the command that has a function's name, with its docstring as the help."""
        text = action.__doc__
        subparser = subparsers.add_parser(action.__name__, help=text, description=text)
        takes_arrays = _add_inputs in groups
        subparser.set_defaults(action=action, arrays=[], input=[], takes_arrays=takes_arrays)
        for add_group in groups:
            add_group(subparser)
        return subparser

    to_compile = _add_model, _add_target, _add_steering
    to_run = *to_compile, _add_inputs

    add = command(commands.run, *to_run).add_argument
    add(
        "-o",
        "--output",
        action="append",
        required=True,
        metavar="[NAME=]Y.npy",
        help="one for each output",
    )
    command(commands.compare, *to_run)
    command(commands.bench, *to_run)
    command(commands.summary, _add_model)
    command(commands.profile, *to_run)

    add = command(commands.report, *to_run).add_argument
    add("-o", "--output", default="report.html", metavar="PAGE.html", help="default: report.html")

    add = command(commands.compile, *to_compile).add_argument
    add("-o", "--output", required=True, metavar="MODEL.tinyconv", help="for tc.load")

    add = command(commands.export, *to_compile).add_argument
    add("-o", "--output", required=True, metavar="FOLDER", help="where the two files go")
    add("--name", default="model", help="of the files and the C functions; default: model")
    add(
        "--stream",
        nargs="?",
        const="",
        metavar="SIZE",
        help="export a stream along this dynamic size",
    )

    add = command(commands.tune, *to_compile).add_argument
    add("-o", "--output", required=True, metavar="FILE.json", help="for --choices")
    add("--seconds", type=float, default=60, help="default: 60")

    command(commands.opt, _add_text, _add_target)

    dump = command(commands.dump, *to_compile)
    dump.add_argument("--kernel", metavar="NAME", help="only this kernel, or this layer's")
    dump.add_argument("--legend", action="store_true", help="start with a key to the notation")
    add = dump.add_mutually_exclusive_group().add_argument
    add("--stage", default="loops", help="a pass, or graph, loops, llvm, asm or cuda")
    add("--diff", metavar="PASS", help="what this pass changed")
    add("--all", dest="folder", metavar="FOLDER", help="write every stage into a numbered file")

    add = command(commands.value, *to_run).add_argument
    add("--name", required=True, help="such as conv1.im2col")
    add("--stage", help="default: the first that has the value")
    add("-o", "--output", metavar="V.npy", help="save it instead")
    return parser


def _add_model(parser: ArgumentParser) -> None:
    model_help = "an .onnx file, a .pt2 from torch.export.save, or a .tinyconv file"
    parser.add_argument("model", type=Path, help=model_help)
    shape_help = "an input's shape; or 1x3x224x224; or n,3,h,w, with dynamic sizes"
    _add_list(parser, "--shape", "shape", "[NAME=]1,3,224,224", shape_help)
    _add_list(parser, "--typical", "typical", "h=512,w=512", "size hints: the sizes to plan for")
    for flag, dest, verb in ("--from", "starts", "start"), ("--to", "ends", "end"):
        text = f"cut an ONNX model: {verb} at this tensor"
        parser.add_argument(flag, dest=dest, action="append", metavar="TENSOR", help=text)


def _add_text(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="a graph or loops as text; - for standard input")
    parser.add_argument("--passes", default="", metavar="A,B", help="names, or FILE.py:FUNCTION")


def _add_target(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", default="cpu", help="cpu or cuda")
    add("--emulate", action="store_true", help="run the CUDA C on the host, with no GPU")
    add("--threads", type=int, help="default: every core that this process may use")
    add("--layout", default="auto", help="of intermediate values: auto, NCHW or NHWC")
    arch_help = (
        "such as x86-64-v3, aarch64 or sm_90; default: this processor. compile takes several"
    )
    _add_list(parser, "--arch", "archs", "ARCH", arch_help)
    add("--precision", default="float32", help="let products round to tf32, float16 or bfloat16")
    add("--no-winograd", action="store_true", help="sum exactly the products of the definition")


def _add_steering(parser: ArgumentParser) -> None:
    parser.add_argument("--choices", metavar="FILE.json", help="what tune has written")
    parser.add_argument("--seed", type=int, help="makes the model's random numbers repeatable")
    _add_list(parser, "--algorithm", "algorithms", "LAYER=NAME", "one layer's algorithm")
    _add_list(parser, "--pass", "passes", "FILE.py:FUNCTION", "a graph pass to run first")


def _add_inputs(parser: ArgumentParser) -> None:
    text = "an input, or an .npz file; random by default, except for run"
    parser.add_argument("arrays", nargs="*", metavar="[NAME=]X.npy", help=text)
    parser.add_argument("-i", "--input", action="append", metavar="[NAME=]X.npy", help="the same")


def _add_list(parser: ArgumentParser, flag: str, dest: str, metavar: str, text: str) -> None:
    """Adds an option that may be given any number of times."""
    parser.add_argument(flag, dest=dest, action="append", default=[], metavar=metavar, help=text)
