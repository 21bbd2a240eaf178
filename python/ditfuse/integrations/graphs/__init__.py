"""Replays a model's step as a CUDA graph. Only `recorder` calls CUDA's graph interface."""
