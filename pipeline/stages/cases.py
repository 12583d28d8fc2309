"""Record the source model's outputs for an engine with its own `dims`, profiles, `preprocess` or `postprocess`."""

from pipeline.stages import command

if __name__ == "__main__":
    command.main("cases", __doc__)
