import argparse
import ast
import sys
from typing import Any

from shardopt.check.layouts import LAYOUTS
from shardopt.check.pool import RankError
from shardopt.check.run import Trial, check, load_class


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m shardopt")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser(
        "check", help="run an optimizer under each layout, and compare with one process"
    )
    command.add_argument("target", metavar="package:OptimizerClass")
    command.add_argument(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument for the constructor, such as lr=0.01",
    )
    command.add_argument(
        "--layouts",
        nargs="+",
        choices=LAYOUTS,
        default=list(LAYOUTS),
        metavar="NAME",
        help=", ".join(LAYOUTS),
    )
    command.add_argument("--steps", type=int, default=12)
    command.add_argument("--tolerance", type=float, default=1e-6)
    command.add_argument(
        "--judge",
        choices=["distribute", "as-is", "both"],
        default="distribute",
        help="the columns whose mismatch makes the exit status 1",
    )
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        load_class(arguments.target)
    except (ImportError, ValueError) as error:
        parser.error(str(error))
    trial = Trial(arguments.target, dict(arguments.option), arguments.steps, matrices_only=False)
    try:
        return 0 if check(trial, arguments.layouts, arguments.tolerance, arguments.judge) else 1
    except RankError as error:
        print(f"{arguments.target} fails in one process, on {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
