import pytest
import torch
from torch.testing import assert_close

from pyro_ext.joint.recording import record
from pyro_ext.joint.rewrites import simplify
from pyro_ext.joint.tracing import MismatchError, Traced, verify

DATA = torch.arange(1.0, 4.0)


def operators(function, *inputs):
    recording = record(function, inputs)
    simplify(recording)
    return [str(node.target) for node in recording.graph.nodes if node.op == "call_function"]


def test_constants_and_repeats_are_computed_once():
    def function(x):
        return [x.exp() * DATA.log().sum() + x.exp().detach()]

    graph, x = Traced(function, [torch.randn(3)]), torch.randn(3)
    assert operators(function, x) == ["aten.exp.default", "aten.mul.Tensor", "aten.add.Tensor"]
    assert_close(graph(x), function(x))


def test_writes_in_place_are_not_folded_or_merged():
    def function(x):
        first, second, copy = torch.zeros(3), torch.zeros(3), x.clone()
        before = first.sum()
        first[1:] += x[1:]
        second.add_(1)
        copy.mul_(2)
        return [before + x, first.sum(), second * x, copy + x]

    graph = Traced(function, [torch.randn(3)])
    for x in torch.randn(2, 3):
        assert_close(graph(x), function(x))


def test_random_numbers_stay_random_and_distinct():
    graph = Traced(lambda x: [x + torch.randn(3), x + torch.randn(3)], [torch.zeros(3)])
    draws = torch.stack([*graph(torch.zeros(3)), *graph(torch.zeros(3))])
    assert len(draws.unique(dim=0)) == 4


def test_failed_factorisations_still_raise():
    graph = Traced(lambda x: [torch.linalg.cholesky(x)], [torch.eye(2)])
    with pytest.raises(torch.linalg.LinAlgError):
        graph(-torch.eye(2))


def test_verify_notices_state_that_a_trace_baked_in():
    calls = []

    def function(x):
        calls.append(None)
        return [x * len(calls)]

    with pytest.raises(MismatchError):
        verify(Traced(function, [torch.ones(2)]), function, [torch.ones(2)])
