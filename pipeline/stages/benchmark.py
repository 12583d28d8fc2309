"""Time an engine on the GPU at each `opt` shape, beside its source model where that runs there."""

from pipeline.stages import command

if __name__ == "__main__":
    command.main("benchmark", __doc__)
