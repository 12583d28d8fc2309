"""The `trt-pipeline` command. Each subcommand imports its work only when it runs, so that --help is quick."""

import argparse
from pathlib import Path
from typing import NoReturn

from pipeline import __version__
from pipeline.errors import run_command


def _init(options: argparse.Namespace) -> None:
    from pipeline.cli import init

    init.run(options.folder, options.model)


def main() -> NoReturn:
    parser = argparse.ArgumentParser(prog="trt-pipeline", description="Validated TensorRT engines, versioned with DVC.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="create a project", description="Create a project. Nothing is overwritten.")
    init.add_argument(
        "folder", type=Path, metavar="DIR", help="a new or existing folder, which may be inside a repository"
    )
    init.add_argument("--from", dest="model", type=Path, metavar="MODEL", help="write the entries for this model file")
    init.set_defaults(command=_init)

    options = parser.parse_args()
    run_command(lambda: options.command(options))
