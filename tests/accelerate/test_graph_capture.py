"""Which steps are captured, how many graphs are kept, and what a failed capture leaves behind."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ditfuse
from ditfuse.integrations import slots
from ditfuse.integrations.graphs import cache
from support.call import assert_same_bits
from support.graphs import count_graphs, reason


class Small(nn.Module):
    def __init__(self, extra=lambda self, x, y: y):
        super().__init__()
        self.norm, self.linear, self.extra = nn.RMSNorm(8), nn.Linear(8, 8), extra
        self.register_buffer("total", torch.zeros(8))
        self.steps = 0

    def forward(self, x, option=None):
        return self.extra(self, x, self.linear(self.norm(x)))


def small(device, *extra, **options):
    torch.manual_seed(0)
    return ditfuse.accelerate(Small(*extra).to(device), trace=False, **options)


def _count(self, x, y):
    self.steps += 1
    return y * self.steps


KEPT = []


@pytest.mark.parametrize(
    ("extra", "why"),
    [
        (lambda self, x, y: y if y.sum().item() > 0 else -y, "waits for a tensor's values"),
        (lambda self, x, y: y[y > 0], "waits for a tensor's values"),
        (lambda self, x, y: y if y.any() else -y, "waits for a tensor's values"),
        (lambda self, x, y: y[torch.where(y > 0)], "waits for a tensor's values"),
        (lambda self, x, y: y + torch.randn_like(y), "random numbers"),
        (lambda self, x, y: y + self.total.add_(y[0]), "writes to an input or"),
        (lambda self, x, y: y + x.mul_(2), "writes to an input or"),
        (lambda self, x, y: KEPT.append(y) or y, "keeps a tensor"),
        (_count, "change from one step to the next"),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_that_a_graph_would_get_wrong_runs_without_one(device, graphs, extra, why, mode):
    results = []
    for cuda_graphs in (False, True):
        model, xs = small(device, extra, cuda_graphs=cuda_graphs), torch.randn(6, 3, 8).to(device)
        with mode():
            results.append([*map(model, xs), xs, model.total, torch.rand(1, device=device)])
    assert_same_bits(*results)
    assert why in reason(model)


@torch.no_grad()
def test_a_graph_that_gives_other_bits_is_not_used(device, graphs):
    factors = iter([1, 1, 1, 2])  # two steps, the audit and the capture
    model = small(device, lambda self, x, y: y * next(factors, 1), cuda_graphs=True)
    x = torch.randn(3, 8).to(device)
    results = [model(x) for _ in range(4)]
    assert_same_bits(results[1:], results[:-1])
    assert "same bits" in reason(model)


@torch.no_grad()
def test_a_graph_keeps_a_table_from_outside_the_model(device, graphs):
    tables = [torch.ones(8, device=device)]
    model = small(device, lambda self, x, y: y + tables[0], cuda_graphs=True)
    for _ in range(2):
        model(torch.randn(3, 8, device=device))
    (kept,) = next(iter(slots.mark_of(model).graphs.graphs.values()))._tables
    assert kept is tables[0].untyped_storage()


def _record_order(model, monkeypatch):
    """Lists the replays of the model's graph and the comparisons of its snapshot, as they come."""
    events, graphs = [], slots.mark_of(model).graphs
    (graph,) = graphs.graphs.values()
    for owner, name in ((graph, "replay"), (graphs._snapshot, "matches")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda x, f=method: events.append(f.__name__) or f(x))
    return events


@torch.no_grad()
def test_a_replay_starts_before_the_check_and_is_discarded_if_stale(device, graphs, monkeypatch):
    # The compiler's form of upsampling has an index, which the eager kernel does not.
    model = small(device, lambda self, x, y: F.interpolate(y[None], 8)[0], cuda_graphs=True)
    x = torch.randn(3, 8, device=device)
    before = [model(x) for _ in range(2)][-1]
    events = _record_order(model, monkeypatch)
    model.extra = lambda self, x, y: -y
    assert_same_bits(model(x), -before)
    assert events == ["replay", "matches"]


@torch.no_grad()
def test_a_patch_of_nn_module_drops_the_graph_only_if_calls_see_it(device, graphs, monkeypatch):
    model, x = small(device, cuda_graphs=True), torch.randn(3, 8, device=device)
    expected = [model(x) for _ in range(2)][-1]
    # This is what Dynamo does when it is first used, as by a pipeline's VAE after the last step.
    initialize, call = nn.Module.__init__, nn.Module.__call__
    monkeypatch.setattr(nn.Module, "__init__", lambda *given: initialize(*given))
    monkeypatch.setattr(nn.Module, "is_patched", True, raising=False)
    assert_same_bits(model(x), expected)
    assert reason(model) is None

    def negating_linears(module, *given):
        return -call(module, *given) if type(module) is nn.Linear else call(module, *given)

    monkeypatch.setattr(nn.Module, "__call__", negating_linears)
    assert_same_bits(model(x), -expected)


@torch.no_grad()
def test_a_graph_whose_weights_were_freed_is_not_started(device, graphs, monkeypatch):
    model, x = small(device, cuda_graphs=True), torch.randn(3, 8, device=device)
    expected = [model(x) for _ in range(2)][-1]
    events, storage = _record_order(model, monkeypatch), model.linear.weight.untyped_storage()
    model.linear.weight.data = model.linear.weight.clone()
    storage.resize_(0)
    assert_same_bits(model(x), expected)
    assert events == ["matches"]


@torch.no_grad()
def test_a_graph_is_not_started_with_an_index_that_only_a_new_table_has(device, graphs):
    model = small(device, lambda self, x, y: self.table(x[:, 0].long()), cuda_graphs=True)
    old = model.table = nn.Embedding(2, 8, device=device)
    for _ in range(3):
        assert_same_bits(model(torch.ones(3, 8, device=device))[0], old.weight[1])
    assert reason(model) is None
    model.table = nn.Embedding(4, 8, device=device)
    assert_same_bits(model(torch.full((3, 8), 3.0, device=device))[0], model.table.weight[3])


@torch.no_grad()
def test_an_argument_that_cannot_be_compared_is_named(device, graphs):
    model = small(device, cuda_graphs=True)
    for _ in range(3):
        model(torch.randn(3, 8, device=device), option=io.BytesIO())
    assert "it is given a BytesIO" in reason(model)


@torch.no_grad()
def test_graphs_are_bounded_and_a_size_seen_once_gets_none(device, graphs):
    model, plain = small(device, cuda_graphs=True), small(device)

    def run(lengths, repeats):
        for length in lengths:
            for x in torch.randn(repeats, length, 8, device=device):
                assert_same_bits(model(x), plain(x))

    run(range(1, 51), 1)
    assert count_graphs(model) == 0
    run(range(1, 51), 2)
    assert count_graphs(model) == cache.MAX_GRAPHS and reason(model)
    run([1], 1), run([60], cache.CALLS_TO_EVICT)
    assert count_graphs(model) == cache.MAX_GRAPHS and reason(model) is None
    run([1], 1)
    assert reason(model) is None
    run([2], 1)
    assert reason(model)


@torch.no_grad()
def test_a_model_that_never_settles_is_seldom_explored(device, graphs, monkeypatch):
    taken, snapshot = [], cache.Snapshot
    monkeypatch.setattr(cache, "Snapshot", lambda *given: taken.append(1) or snapshot(*given))
    model = small(device, _count, cuda_graphs=True)
    for _ in range(200):
        model(torch.ones(1, 8, device=device))
    assert len(taken) < 10
    for extra, steps in ((lambda self, x, y: y, 70), (lambda self, x, y: -y, 2)):
        model.extra = extra
        for _ in range(steps):
            model(torch.ones(1, 8, device=device))
        assert reason(model) is None


@torch.no_grad()
def test_a_capture_that_cuda_refuses_leaves_it_usable(cuda):
    def wait_on_three_rows(self, x, y):
        if len(x) == 3:
            torch.cuda.synchronize()
        return y

    model, x = small(cuda, wait_on_three_rows, cuda_graphs=True), torch.randn(3, 8, device=cuda)
    for rows in (1, 3):
        assert_same_bits([model(x[:rows]) for _ in range(3)], [small(cuda)(x[:rows])] * 3)
    assert "its capture failed" in reason(model)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(8, device=cuda).isfinite().all()
    assert_same_bits([model(x[:2]) for _ in range(3)], [small(cuda)(x[:2])] * 3)
    assert reason(model) is None


def test_a_graph_outlives_another_model_s(cuda):
    """A long product with few rows is split, and its parts are summed in cuBLAS's workspace."""
    x = torch.randn(8, 2**16, device=cuda, dtype=torch.bfloat16)
    models = [nn.Sequential(nn.Linear(2**16, 64), nn.RMSNorm(64)).to(x) for _ in range(2)]
    for model, mode in zip(models, (torch.inference_mode, torch.no_grad), strict=True):
        ditfuse.accelerate(model, trace=False, cuda_graphs=True)
        with mode():
            results = [model(x) for _ in range(3)]
        assert reason(model) is None
    del models[0]
    torch.cuda.empty_cache()
    canary = torch.zeros(2**26, device=cuda)
    with torch.no_grad():
        assert_same_bits(models[0](x), results[0])
    assert not canary.any() and torch.randn(8, device=cuda).isfinite().all()


@torch.no_grad()
@pytest.mark.parametrize(
    "extra",
    [
        lambda self, x, y: y + torch.tensor([2.0], device=y.device),
        lambda self, x, y: y + torch.ones(8).to(y.device),
        lambda self, x, y: y.cpu(),
    ],
)
def test_a_copy_between_devices_is_not_captured(cuda, extra):
    model = small(cuda, extra, cuda_graphs=True)
    for _ in range(3):
        model(torch.randn(3, 8, device=cuda))
    assert "copies between devices" in reason(model)


@torch.no_grad()
def test_the_memory_comes_back(cuda):
    def reserved_after_a_model():
        model = small(cuda, cuda_graphs=True)
        for _ in range(3):
            model(torch.ones(2**22, 8, device=cuda))
        assert reason(model) is None
        del model
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved_after_a_model()  # which includes cuBLAS's workspaces
    assert reserved_after_a_model() <= before
