"""Simplify the exported graph, and check it against the source model across the range."""

from pipeline.stages import command

if __name__ == "__main__":
    command.main("simplify", __doc__)
