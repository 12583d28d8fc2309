"""Export the saved model to ONNX."""

from pipeline.stages import command

if __name__ == "__main__":
    command.main("export", __doc__)
