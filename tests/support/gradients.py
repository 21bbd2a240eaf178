"""Gradients against float64 autograd of the oracle, and calls of the backward ops."""

import torch

import ditfuse
from support.call import as_tuple, launches, overload
from support.oracle import Exact, exact, excess

# The order of each backward op's results, as docs/training.md gives it.
_NORM = ["weight", "bias", "scale", "shift"]
RESULTS = {
    "rmsnorm": ["input", "weight"],
    "fused_norm_scale_shift": ["x", *_NORM, "scale_table", "shift_table"],
    "fused_scale_residual_norm_scale_shift": [
        "residual",
        "x",
        "gate",
        *_NORM,
        "gate_table",
        "scale_table",
        "shift_table",
    ],
    "residual_gate_add": ["update", "gate", "gate_table"],
    "qk_norm_rope": ["q", "k", "q_weight", "k_weight", "q_bias", "k_bias"],
    "silu_mul": ["a", "b"],
    "gelu_mul": ["a", "b"],
    "gelu": ["x"],
}


def native_operands(call):
    return [name for name in RESULTS[call.op] if name in call.tensors]


def cotangents_for(call):
    return [torch.randn(r.shape).to(r.device, r.dtype) for r in call.function()]


def backward_call(call, cotangents, names=None):
    """The backward op and its arguments; by default for every operand."""
    names = native_operands(call) if names is None else names
    op, arguments = call.schema_call()
    cotangents = [*cotangents, None][: len(op._schema.returns)]
    wanted = sum(1 << RESULTS[call.op].index(name) for name in names)
    return overload(f"{call.op}_backward"), (*cotangents, wanted, *arguments)


def backward(call, names, cotangents):
    """Through torch.ops; the gradients that were asked for, by name."""
    op, arguments = backward_call(call, cotangents, names)
    results = dict(zip(RESULTS[call.op], as_tuple(op(*arguments)), strict=True))
    assert all(result.shape == (0,) for name, result in results.items() if name not in names)
    return {name: results[name] for name in names}


def autograd(call, names, cotangents, run=lambda call: call.function()):
    """A cotangent of None leaves that result unused. Operands that nothing reaches get zeros."""
    leaves = {name: call.tensors[name].detach().requires_grad_() for name in names}
    pairs = zip(run(call.replace(**leaves)), cotangents, strict=True)
    used = [(r, c) for r, c in pairs if c is not None and r.requires_grad]
    if not used:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    results, cotangents = zip(*used, strict=True)
    found = torch.autograd.grad(results, list(leaves.values()), cotangents, materialize_grads=True)
    return dict(zip(names, found, strict=True))


def assert_gradients(got, call, cotangents):
    """Half an ulp, plus what float32 arithmetic costs: 2^-18 of the gradient's scale, and in an
    ill-conditioned row a multiple of what it costs PyTorch's own autograd."""

    def differentiate(dtype, cotangents, run):
        cast = [None if c is None else c.to(dtype) for c in cotangents]
        return autograd(call.map_floats(lambda t: t.to(dtype)), list(got), cast, run)

    def oracle(call):
        return [result.value for result in exact(call)]

    expected = differentiate(torch.float64, cotangents, oracle)
    single = differentiate(torch.float32, cotangents, lambda c: c.function(api=ditfuse.reference))
    # A sum may cancel by chance, but not for several cotangents.
    others = [
        differentiate(
            torch.float64, [c if c is None else torch.randn_like(c) for c in cotangents], oracle
        )
        for _ in range(2)
    ]
    for name, gradient in got.items():
        want, operand = expected[name], call.tensors[name]
        assert (gradient.shape, gradient.dtype) == (operand.shape, operand.dtype), name
        if gradient.numel():
            scale = max(1.0, *(float(g[name].abs().max()) for g in (expected, *others)))
            allowed = 2**-18 * scale + 16 * float((single[name] - want).abs().max())
            worst = float(excess(gradient, Exact(want, allowed * 2**23, operand.dtype)).max())
            assert worst <= 1, f"{name}'s gradient is off by {worst:.3g} times the bound: {call}"


def verify_gradients(call, cotangents=None, names=None, through=autograd):
    """Differentiates the call, proves that a backward kernel ran, and holds it against float64."""
    names = native_operands(call) if names is None else names
    cotangents = cotangents_for(call) if cotangents is None else cotangents
    with launches() as ran:
        got = through(call, names, cotangents)
    assert_gradients(got, call, cotangents)
    reached = [g for name, g in got.items() if name in RESULTS[call.op] and g.any()]
    if call.op == "qk_norm_rope" and call.arguments.get("norm_type", "rms") is None:
        # A rotation's backward is another launch of the forward kernel.
        rotations = sum(count for variant, count in ran.items() if call.op in variant)
        assert not reached or rotations == (1 if through is backward else 2), (ran, call)
    else:
        assert not reached or any("_backward" in variant for variant in ran), (ran, call)
    return got
