"""Public architectures with seeded random weights, each taken to an fp16 engine from the shortest settings."""
