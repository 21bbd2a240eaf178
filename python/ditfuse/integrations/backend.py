"""`torch.compile(model, backend="ditfuse")`. An entry point registers it under that name."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from ditfuse._core.dynamo_private import find_backend
from ditfuse.integrations.rewriter.rewrite import rewrite


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    """Rewrites the graph into ditfuse's ops. The option "then" names a backend to run next."""
    options = dict(options or {})
    then = options.pop("then", None)
    if options:
        raise ValueError(f'ditfuse: the only option of this backend is "then", got {list(options)}')
    try:
        rewritten = rewrite(graph, inputs, runs_eagerly=then is None)
    except Exception as error:
        warnings.warn(f"ditfuse left a graph as it was: {error}", RuntimeWarning, stacklevel=2)
        rewritten = None
    if rewritten is not None:
        # Later backends read what Dynamo has noted on its own module.
        graph.graph = rewritten.module.graph
    return graph.forward if then is None else find_backend(then)(graph, inputs)
