"""The `trt-pipeline` command. Each subcommand imports its work only when it runs, so that --help is quick."""

import argparse
import importlib
from pathlib import Path
from typing import NoReturn

from pipeline.cli import flag_types, tools
from pipeline.console import add_params_option, add_verbose_option, run_command, verbosity
from pipeline.version import __version__

# The options that a command's `run` takes, in order. One that is not listed takes them all as one.
_ARGUMENTS = {
    "init": ("folder", "model", "large", "data"),
    "status": ("params", "json"),
    "diff": ("params", "revision", "md", "json"),
    "resolve": ("params",),
    "bisect": ("params", "engine", "cpu", "json"),
    "fleet": ("params", "address", "jobs", "wait"),
    "cache": ("action", "engines", "json"),
    "doctor": ("files", "full", "json"),
    "inspect": ("path", "backend", "device", "json", "allowHostCode"),
}


def _add_project_commands(add: tools.Add) -> None:
    init = add("init", "create a project; nothing is overwritten")
    init.add_argument(
        "folder", type=Path, metavar="DIR", help="a new or existing folder, which may be inside a repository"
    )
    about = "write the entries for this model: a file, a folder or hf://owner/name"
    init.add_argument("--from", dest="model", metavar="MODEL", help=about)
    init.add_argument("--data", type=Path, metavar="SAMPLES", help="its samples: arrays, a text file, images or audio")
    init.add_argument("--large", action="store_true", help="put `plan` in its own dvc.yaml, for quicker idle runs")

    status = add("status", "say what would rerun, and why")
    status.epilog = "Nothing is changed. The exit code is 0 only when all is current."
    add_params_option(status)
    status.add_argument("--json", action="store_true", help="print the jobs and their reasons as JSON")

    diff = add("diff", "say what has changed for each engine since a git revision")
    diff.add_argument("revision", metavar="REV", help="a tag, a branch or a commit that has reports/metrics.json")
    add_params_option(diff)
    form = diff.add_mutually_exclusive_group()
    form.add_argument("--md", action="store_true", help="print a Markdown table, for a pull request")
    form.add_argument("--json", action="store_true", help="print each engine before and after as JSON")

    add_params_option(add("resolve", "settle a merge's conflicts in dvc.lock, stages/ and reports/, with no rebuild"))

    bisect = add("bisect", "name the first layer at which a failed engine leaves the reference")
    bisect.add_argument("engine", metavar="ENGINE", help="its name in params.yaml, or its folder")
    add_params_option(bisect)
    add_verbose_option(bisect)
    bisect.add_argument("--cpu", action="store_true", help="follow the graph on the CPU, even where there is a GPU")
    bisect.add_argument("--json", action="store_true", help="print the result and every probe as JSON")

    fleet = add("fleet", "run the stages that are out of date side by side, with Ray")
    add_params_option(fleet)
    add_verbose_option(fleet)
    fleet.add_argument("--address", help="the Ray cluster to join (default: start one here, on loopback)")
    fleet.add_argument("--jobs", "-j", type=flag_types.count, metavar="N", help="the most stages at once")
    about = "how long to wait for a worker that the cluster lacks (default: %(default)s)"
    fleet.add_argument("--wait", type=float, default=30, metavar="SECONDS", help=about)


def main() -> NoReturn:
    parser = argparse.ArgumentParser(prog="trt-pipeline", description="Validated TensorRT engines, versioned with DVC.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND", dest="command")

    def add(name: str, about: str) -> argparse.ArgumentParser:
        # A misspelt flag of trtexec's must not be taken for another.
        return commands.add_parser(
            name, help=about, description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=name in _ARGUMENTS
        )

    _add_project_commands(add)
    tools.add_all(add)
    options = parser.parse_args()
    names = _ARGUMENTS.get(options.command)
    arguments = [getattr(options, name) for name in names] if names else [options]
    with verbosity(getattr(options, "verbose", False)):
        run_command(lambda: importlib.import_module(f"{__name__}.{options.command}").run(*arguments))
