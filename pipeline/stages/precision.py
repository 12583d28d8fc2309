"""Write the graph that TensorRT is given, in the engine's precision."""

from pipeline.stages import command

if __name__ == "__main__":
    command.main("precision", __doc__)
