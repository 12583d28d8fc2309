"""Check params.yaml, and write the key of every stage to stages/."""

import argparse
from pathlib import Path

from pipeline.console import add_params_option, add_verbose_option, run_command, say
from pipeline.project import params, planner
from pipeline.project.layout import Layout


def run(path: Path) -> None:
    settings = params.load(path)
    plan = planner.make(settings, check_dvc=True)
    changed = planner.write(plan, Layout(settings.root))
    say(f"Planned {len(plan)} jobs; new or changed: {len(changed) or 'none'}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m pipeline.stages.plan", description=__doc__)
    add_params_option(parser)
    add_verbose_option(parser)
    parser.add_argument("--planned", action="store_true", help=argparse.SUPPRESS)
    run_command(lambda: run(parser.parse_args().params))
