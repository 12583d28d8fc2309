"""Record the source model's outputs, on the samples and at the ends of the range."""

from pipeline.stages import command

if __name__ == "__main__":
    command.main("reference", __doc__)
