"""One module per way to an engine, each offering `build`."""
