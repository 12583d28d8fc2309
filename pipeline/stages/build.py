"""Build a TensorRT engine and its manifest, by the engine's path."""

from pipeline.stages import command

if __name__ == "__main__":
    command.main("build", __doc__)
