"""Record the source model's outputs, and compare a graph or an engine with them."""
