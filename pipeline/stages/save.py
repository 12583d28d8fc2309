"""Load a model, learn its inputs and outputs, and save a snapshot that all later stages start from."""

from pipeline.stages import command

if __name__ == "__main__":
    command.main("save", __doc__)
