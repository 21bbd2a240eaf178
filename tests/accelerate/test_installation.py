"""What other libraries do to a module's forward: unwrapping, replicating, replacing, copying."""

import copy
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook
from torch import nn

import accelerate
import ditfuse
from support.call import launches
from support.small_models import assert_matches, blocks_of, build, each_family, infer, infer_fused


@pytest.fixture
def norm():
    return ditfuse.accelerate(nn.RMSNorm(8, 1e-6))


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def launched(module, x):
    with launches() as ran:
        result = module(x)
    assert bool(ran) == bool(ditfuse.explain(module).fused)
    return result, ran.total()


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_unwrapping_keeps_the_guard(norm, accelerator):
    x = torch.randn(8, 8)
    prepared = accelerator.prepare(norm)
    assert launched(prepared, x)[1] == 0  # under autocast
    norm = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    result, count = launched(norm, x.T)
    assert torch.equal(result, nn.functional.rms_norm(x.T, [8], eps=1e-6)) and count == 0
    assert launched(norm, x)[1] == launched(copy.deepcopy(norm), x)[1] == 1
    with norm.register_forward_hook(lambda module, args, result: result * 0):
        assert not norm(x).any()
    assert vars(ditfuse.restore(norm)).keys() <= {*vars(nn.RMSNorm(8)), "_is_accelerate_prepared"}
    assert launched(norm, x)[1] == 0


def test_restore_keeps_a_wrapper_that_copied_our_attributes(accelerator):
    conv = accelerator.prepare(ditfuse.accelerate(nn.Conv2d(3, 4, 2, 2)))
    wrapper, x = conv.forward, torch.randn(1, 3, 4, 4)
    assert launched(conv, x)[1] == 1
    assert ditfuse.restore(conv).forward == wrapper and launched(conv, x)[1] == 0
    with pytest.warns(RuntimeWarning, match="forward was replaced"):
        ditfuse.accelerate(conv)
    assert launched(conv, x)[1] == 1


def test_a_wrapper_of_a_child_is_not_taken_for_ours():
    (model, inputs), (stock, _) = build("flux"), build("flux")
    for each in (ditfuse.accelerate(model), stock):
        child = each.transformer_blocks[0].attn.norm_q
        inner = child.forward.__func__
        child.forward = functools.wraps(inner)(lambda *a, f=inner: 3 * f(*a)).__get__(child)
    assert_matches(infer_fused(model, inputs), infer(stock, inputs))


def test_every_layer_of_wrapping_is_guarded(norm):
    x, function = torch.randn(8, 8).T, norm.forward.__func__
    while function is not None:
        assert torch.equal(function(norm, x), nn.RMSNorm.forward(norm, x))
        function = getattr(function, "__wrapped__", None)


def test_the_forward_names_its_arguments(norm):
    assert list(inspect.signature(norm.forward).parameters) == ["x"]
    assert launched(norm, torch.ones(8))[0].shape == norm(x=torch.ones(8)).shape


COPIES = {
    "replica": lambda module: module._replicate_for_data_parallel(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
}


@pytest.mark.parametrize("first", COPIES)
@pytest.mark.parametrize("second", COPIES)
def test_a_copy_computes_with_its_own_weights(norm, first, second):
    twin = COPIES[second](COPIES[first](norm))
    twin._parameters = {"weight": torch.full((8,), 2.0)}
    result, count = launched(twin, torch.ones(8))
    assert result.tolist() == pytest.approx([2] * 8) and count == 1
    ditfuse.restore(twin)
    result, count = launched(norm, torch.ones(8))
    assert result.tolist() == pytest.approx([1] * 8) and count == 1


def test_a_deep_copy_of_the_attributes_follows_the_new_module():
    conv, x = ditfuse.accelerate(nn.Conv2d(3, 4, 2, 2, bias=False)), torch.randn(1, 3, 4, 4)
    # A parametrized class copies itself so.
    twin = copy.deepcopy(nn.utils.parametrizations.weight_norm(conv))
    twin.parametrizations.weight.original0.data.zero_()
    assert conv(x).any() and not twin(x).any()


@pytest.mark.parametrize("library", ["accelerate", "diffusers"])
def test_a_deep_copy_under_hooks_has_its_own_weights(norm, library):
    if library == "accelerate":
        accelerate.hooks.add_hook_to_module(norm, accelerate.hooks.ModelHook())
    else:
        HookRegistry.check_if_exists_or_initialize(norm).register_hook(ModelHook(), "idle")
    stock = ditfuse.restore(copy.deepcopy(norm))
    twin = copy.deepcopy(norm)
    for each in (stock, twin):
        each.weight.data.fill_(2)
    assert_matches(twin(torch.ones(8)), stock(torch.ones(8)))


@each_family
def test_replicas_of_a_whole_model(device, name):
    stock, inputs = build(name, device)
    model = ditfuse.accelerate(build(name, device)[0])
    for parameter in model.parameters():
        parameter.data.zero_()

    def replicate(module, weights):
        replica = module._replicate_for_data_parallel()
        replica._parameters = dict(weights._parameters)
        for key, child in module.named_children():
            replica._modules[key] = replicate(child, weights._modules[key])
        return replica

    assert_matches(infer_fused(replicate(model, stock), inputs), infer(stock, inputs))


def test_data_parallel(cuda):
    model = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8)).to(cuda)
    x, parallel = torch.randn(4, 8, device=cuda), nn.DataParallel(model, [0, 0])
    expected = torch.autograd.grad(parallel(x).sin().sum(), list(model.parameters()))
    ditfuse.accelerate(parallel)
    with launches() as ran:
        got = torch.autograd.grad(parallel(x).sin().sum(), list(model.parameters()))
    torch.testing.assert_close(got, expected)
    assert sum(count for name, count in ran.items() if "/rmsnorm/" in name) == 2


@each_family
def test_del_frees_the_weights_at_once(name, no_collector):
    model, inputs = build(name)
    infer_fused(ditfuse.accelerate(model), inputs)
    ditfuse.explain(model)
    twin = copy.deepcopy(model)
    held = [weakref.ref(p) for m in (model, twin) for b in blocks_of(m) for p in b.parameters()]
    del model, twin
    assert not any(reference() is not None for reference in held)


def test_a_forward_outlives_its_module(no_collector):
    norm = ditfuse.accelerate(nn.RMSNorm(8, 1e-6))
    forward, weight = norm.forward, weakref.ref(norm.weight)
    norm.eps = 3.0
    del norm
    assert forward(torch.ones(8)).tolist() == pytest.approx([0.5] * 8)
    del forward
    assert weight() is None


@pytest.mark.parametrize("remove", ["delete", "assign stock"])
def test_accelerate_puts_a_removed_forward_back(norm, remove):
    del norm.forward
    if remove == "assign stock":
        norm.forward = norm.forward
    assert launched(norm, torch.ones(8))[1] == 0
    assert launched(ditfuse.accelerate(norm), torch.ones(8))[1] == 1
