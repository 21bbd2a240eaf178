"""Rewrites a graph that TorchDynamo captured into ditfuse's ops. It knows no model or library."""
