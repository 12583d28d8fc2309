"""The `trt-pipeline` command. Each subcommand imports its work only when it runs, so that --help is quick."""

import argparse
from pathlib import Path
from typing import NoReturn

from pipeline import __version__
from pipeline.console import add_params_option
from pipeline.errors import run_command


def _init(options: argparse.Namespace) -> None:
    from pipeline.cli import init

    init.run(options.folder, options.model, options.large)


def _status(options: argparse.Namespace) -> None:
    from pipeline.cli import status

    status.run(options.params, options.json)


def _bisect(options: argparse.Namespace) -> None:
    from pipeline.cli import bisect

    bisect.run(options.params, options.engine, options.cpu, options.json)


def main() -> NoReturn:
    parser = argparse.ArgumentParser(prog="trt-pipeline", description="Validated TensorRT engines, versioned with DVC.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="create a project", description="Create a project. Nothing is overwritten.")
    init.add_argument(
        "folder", type=Path, metavar="DIR", help="a new or existing folder, which may be inside a repository"
    )
    init.add_argument("--from", dest="model", type=Path, metavar="MODEL", help="write the entries for this model file")
    init.add_argument("--large", action="store_true", help="put `plan` in its own dvc.yaml, for quicker idle runs")
    init.set_defaults(command=_init)

    about = "say what would rerun, and why"
    details = f"{about.capitalize()}. Nothing is changed. The exit code is 0 only when all is current."
    status = commands.add_parser("status", help=about, description=details)
    add_params_option(status)
    status.add_argument("--json", action="store_true", help="print the jobs and their reasons as JSON")
    status.set_defaults(command=_status)

    about = "name the first layer at which a failed engine leaves the reference"
    bisect = commands.add_parser("bisect", help=about, description=f"{about.capitalize()}.")
    bisect.add_argument("engine", metavar="ENGINE", help="its name in params.yaml, or its folder")
    add_params_option(bisect)
    bisect.add_argument("--cpu", action="store_true", help="follow the graph on the CPU, even where there is a GPU")
    bisect.add_argument("--json", action="store_true", help="print the result and every probe as JSON")
    bisect.set_defaults(command=_bisect)

    options = parser.parse_args()
    run_command(lambda: options.command(options))
