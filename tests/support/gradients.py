"""Calls the backward ops, and compares gradients with float64 autograd of the oracle."""

import torch

from support.call import as_tuple, launches, overload
from support.cases import GRADIENTS
from support.oracle import exact, excess
from support.spec import MULTIPLE, Exact

# The longest formula is a norm's n * mean(u * n) / deviation. Each of its three factors that come
# from the forward may be off by MULTIPLE, and a fourth share covers its own products and sums.
GRADIENT_MULTIPLE = 4 * MULTIPLE


def native_operands(call):
    """The names of the call's tensors whose gradients the backward op can compute."""
    return [name for name in GRADIENTS[call.op] if name in call.tensors]


def cotangents_for(call):
    return [torch.randn(r.shape).to(r.device, r.dtype) for r in call.function()]


def backward_call(call, cotangents, names=None):
    """The backward op and its arguments. By default it is asked for every gradient."""
    names = native_operands(call) if names is None else names
    op, arguments = call.schema_call()
    cotangents = [*cotangents, None][: len(op._schema.returns)]
    wanted = sum(1 << GRADIENTS[call.op].index(name) for name in names)
    return overload(f"{call.op}_backward"), (*cotangents, wanted, *arguments)


def backward(call, names, cotangents):
    """Calls the backward op through torch.ops, and returns the named gradients."""
    op, arguments = backward_call(call, cotangents, names)
    results = dict(zip(GRADIENTS[call.op], as_tuple(op(*arguments)), strict=True))
    assert all(result.shape == (0,) for name, result in results.items() if name not in names)
    return {name: results[name] for name in names}


def _differentiate(results, leaves, cotangents, **options):
    pairs = zip(results, cotangents, strict=True)
    used = [(r, c) for r, c in pairs if c is not None and r.requires_grad]
    if not used:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    results, cotangents = zip(*used, strict=True)
    found = torch.autograd.grad(
        results, list(leaves.values()), cotangents, materialize_grads=True, **options
    )
    return dict(zip(leaves, found, strict=True))


def autograd(call, names, cotangents, run=lambda call: call.function()):
    """Differentiates `run(call)`, ignoring each result whose cotangent is None."""
    leaves = {name: call.tensors[name].detach().requires_grad_() for name in names}
    return _differentiate(run(call.replace(**leaves)), leaves, cotangents)


def assert_gradients(got, call, cotangents):
    """Allows each element half an ulp, plus the smaller of two bounds on float32 arithmetic.

    The first is GRADIENT_MULTIPLE * 2^-23 times the element's own terms. It assumes that all
    rounding errors have one sign, so it is too generous for a long sum, in which they mostly
    cancel, and for an ill-conditioned row. The second caps it there: 2^-18 of the gradient's
    largest element, plus 16 times the largest error of PyTorch's own float32 autograd.
    """
    wide = call.map_floats(lambda t: t.detach().double())
    leaves = {name: wide.tensors[name].requires_grad_() for name in got}
    values, value_terms, _ = zip(*exact(wide), strict=True)

    def changed(change):
        return [None if c is None else change(c.double()) for c in cotangents]

    def differentiate(results, change):
        return _differentiate(results, leaves, changed(change), retain_graph=True)

    expected, terms = differentiate(values, lambda c: c), differentiate(value_terms, torch.abs)
    # A sum may cancel by chance, so its typical size is also taken from other cotangents.
    others = [differentiate(values, torch.randn_like) for _ in range(2)]
    del values, value_terms
    single = autograd(
        call.map_floats(torch.Tensor.float),
        list(got),
        changed(torch.Tensor.float),
        lambda call: call.reference(),
    )
    for name, gradient in got.items():
        want, operand = expected[name], call.tensors[name]
        assert (gradient.shape, gradient.dtype) == (operand.shape, operand.dtype), name
        if gradient.numel():
            largest = max(1.0, *(float(g[name].abs().max()) for g in (expected, *others)))
            cap = 2**-18 * largest + 16 * float((single[name] - want).abs().max())
            allowed = (GRADIENT_MULTIPLE * terms[name]).clamp(max=cap * 2**23)
            worst = float(excess(gradient, Exact(want, allowed, operand.dtype)).max())
            assert worst <= 1, f"{name}'s gradient is off by {worst:.3g} times the bound: {call}"


def verify_gradients(call, cotangents=None, names=None, through=autograd):
    """Differentiates the call, checks that a backward kernel ran, and compares with float64."""
    names = native_operands(call) if names is None else names
    cotangents = cotangents_for(call) if cotangents is None else cotangents
    with launches() as ran:
        got = through(call, names, cotangents)
    assert_gradients(got, call, cotangents)
    reached = [g for name, g in got.items() if name in GRADIENTS[call.op] and g.any()]
    if call.op == "qk_norm_rope" and call.arguments.get("norm_type", "rms") is None:
        # A rotation's backward is another launch of the forward kernel.
        rotations = sum(count for variant, count in ran.items() if call.op in variant)
        assert not reached or rotations == (1 if through is backward else 2), (ran, call)
    else:
        assert not reached or any("_backward" in variant for variant in ran), (ran, call)
    return got
