"""Turn PyTorch, TensorFlow and ONNX models into validated TensorRT engines, versioned with DVC."""

__version__ = "0.1.0"
