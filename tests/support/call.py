"""A call of an op as data, which can be made through the Python function or through torch.ops."""

import contextlib
from collections import Counter
from operator import attrgetter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ditfuse
from ditfuse import _C

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def public_ops():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    return sorted(op for space, _, op in names if space == "ditfuse" and not op.startswith("_"))


def overload(name):
    return getattr(torch.ops.ditfuse, name).default


def as_tuple(results):
    if isinstance(results, (tuple, list)):
        return tuple(leaf for result in results for leaf in as_tuple(result))
    return () if results is None else (results,)


def widened(tensor):
    """PyTorch has few functions for FP8, and float32 holds every FP8 value."""
    return tensor.float() if tensor.dtype == torch.float8_e4m3fn else tensor


class Call:
    """`arguments` are those of the Python function, by name, with its first tensor first."""

    def __init__(self, op, **arguments):
        self.op = op
        self.arguments = arguments

    def __repr__(self):
        def show(value):
            if not isinstance(value, torch.Tensor):
                return repr(value)
            return f"{value.dtype}{list(value.shape)}{value.stride()}+{value.storage_offset()}"

        return f"{self.op}({', '.join(f'{k}={show(v)}' for k, v in self.arguments.items())})"

    @property
    def tensors(self):
        return {k: v for k, v in self.arguments.items() if isinstance(v, torch.Tensor)}

    @property
    def first(self):
        return next(iter(self.tensors.values()))

    @property
    def is_fp8(self):
        return self.op.startswith("fp8_")

    @property
    def function_name(self):
        """Within the package."""
        return self.op.replace("fp8_", "fp8.")

    @property
    def has_out(self):
        return hasattr(torch.ops.ditfuse, f"{self.op}_out")

    def replace(self, **arguments):
        return Call(self.op, **(self.arguments | arguments))

    def map(self, function):
        return self.replace(**{name: function(tensor) for name, tensor in self.tensors.items()})

    def map_floats(self, function):
        return self.map(lambda t: function(t) if t.is_floating_point() else t)

    def function(self, out=None):
        """Calls the Python function, and returns the results as a tuple."""
        if self.op == "patch_rows":  # It has no Python function.
            return self.operator()
        function = attrgetter(self.function_name)(ditfuse)
        if out is None:
            return as_tuple(function(**self.arguments))
        out = (*out, None)[:2] if len(overload(self.op)._schema.returns) == 2 else out[0]
        return as_tuple(function(**self.arguments, out=out))

    def reference(self):
        """Calls the op's definition in `ditfuse.reference`, and returns the results as a tuple."""
        if self.op == "patch_rows":  # It only copies, so it is its own definition.
            return self.operator()
        if not self.is_fp8 or self.op == "fp8_quantize":
            return as_tuple(getattr(ditfuse.reference, self.op)(**self.arguments))
        plain = dict(self.arguments)
        options = {name: plain.pop(name) for name in ("min_scale", "prefix") if name in plain}
        y, *others = Call(self.op.removeprefix("fp8_"), **plain).reference()
        return *ditfuse.reference.fp8_quantize(y, **options), *others

    def schema_call(self, out=None):
        """The op and its positional arguments."""
        named = dict(self.arguments)
        if "norm_type" in named:
            named["rms"] = named["norm_type"] and named["norm_type"] == "rms"
        named["tanh"] = named.get("approximate") == "tanh"
        if isinstance(named.get("gate"), (int, float)):
            named["gate_number"] = float(named.pop("gate"))
        defaults = {a.name: a.default_value for a in overload(self.op)._schema.arguments}
        op = overload(self.op if out is None else f"{self.op}_out")
        outs = iter(out or ())
        return op, tuple(
            next(outs, None) if a.alias_info else named.get(a.name, defaults[a.name])
            for a in op._schema.arguments
        )

    def operator(self, out=None):
        """Calls torch.ops.ditfuse, and returns the results as a tuple."""
        op, arguments = self.schema_call(out)
        results = op(*arguments)
        if out is not None:
            assert results is None
            return tuple(out)
        no_k = self.op == "qk_norm_rope" and self.arguments["k"] is None
        return results[:1] if no_k else as_tuple(results)


@contextlib.contextmanager
def launches():
    """Yields a Counter that holds, after the block, the native kernels that ran in it."""
    before, ran = _C.launch_counts(), Counter()
    try:
        yield ran
    finally:
        after = _C.launch_counts()
        ran.update({name: n - before[name] for name, n in after.items() if n > before[name]})


class Allocations(TorchDispatchMode):
    """Collects in `sizes` the bytes of every result that is not a view."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.sizes += [r.nbytes for r in as_tuple(results) if torch.is_tensor(r)]
        return results


class Maker:
    """Makes random tensors. They are drawn on the CPU, so every device sees the same values."""

    def __init__(self, device, dtype=torch.bfloat16):
        self.device = device
        self.dtype = dtype

    def __call__(self, *shape, dtype=None):
        return torch.randn(shape).to(dtype or self.dtype).to(self.device)

    def fp32(self, *shape):
        return self(*shape, dtype=torch.float32)

    def integers(self, high, *shape, dtype=torch.int32):
        return torch.randint(high, shape).to(dtype).to(self.device)


def assert_same_bits(got, expected):
    for a, b in zip(as_tuple(got), as_tuple(expected), strict=True):
        assert a.dtype == b.dtype
        a, b = widened(a), widened(b)
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(a.signbit() | a.isnan(), b.signbit() | b.isnan())
