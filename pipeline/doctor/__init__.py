"""Find out whether this machine's driver, TensorRT and frameworks fit together. Libraries load in other processes."""
