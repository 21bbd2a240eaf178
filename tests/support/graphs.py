"""Reads what became of a model's CUDA graphs."""

import ditfuse
from ditfuse.integrations import slots


def reason(model):
    """Why the last step was not replayed, or None."""
    return ditfuse.explain(model).cuda_graphs[0].reason


def count_graphs(model):
    return len(slots.mark_of(model).graphs.graphs)
