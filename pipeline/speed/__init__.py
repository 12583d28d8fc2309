"""Time an engine, and find what the runtime may do to make its calls faster."""
