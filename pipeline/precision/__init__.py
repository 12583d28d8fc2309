"""Convert a graph to fp16, bf16, int8 or fp8, and keep its sensitive nodes in a higher precision."""
