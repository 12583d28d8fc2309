"""Applications: objects that hold PyTorch modules, whose calls are recorded and then given to engines."""
