"""Compare an engine with the source model. A missed tolerance is a verdict, which the gate acts on."""

from pipeline.stages import command

if __name__ == "__main__":
    command.main("validate", __doc__)
