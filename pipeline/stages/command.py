"""The command line that all stages share."""

import argparse
from typing import NoReturn

from pipeline.console import add_params_option, add_verbose_option, run_command, verbosity
from pipeline.stages import runner
from pipeline.workflow.declarations import STEPS


def main(stage: str, description: str | None) -> NoReturn:
    parser = argparse.ArgumentParser(prog=f"python -m pipeline.stages.{stage}", description=description)
    add_params_option(parser)
    add_verbose_option(parser)
    parser.add_argument("--planned", action="store_true", help="follow the last plan, and run no other stage")
    parser.add_argument("--then", action="append", default=[], help=argparse.SUPPRESS)  # see runner.run_in_subprocess
    per = STEPS[stage].per
    names = argparse.SUPPRESS if per == "project" else f"the {per}s to work on (default: all)"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names)
    options = parser.parse_args()

    def command() -> None:
        if not options.planned:
            runner.update(options.params, stage, options.names)
            return
        for name in runner.planned_names(options.params, stage, options.names):
            runner.run_planned(options.params, stage, name)
            for later in options.then:
                runner.run_if_stale(options.params, *later.split("@", 1))

    with verbosity(options.verbose):
        run_command(command)
