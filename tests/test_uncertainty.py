"""The two parts of uncertainty, as functions of draws."""

import pytest
import torch
from helpers import fixed_normal
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_ext import uncertainty

SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=4)
SEEDS = st.integers(0, 2**31)


def random(seed, *shape):
    return fixed_normal(seed, *shape, dtype=torch.float64)


@given(SHAPES, SEEDS, st.integers(1, 4))
def test_the_parts_of_a_regression_sum_to_the_variance_of_the_mixture(shape, seed, size):
    means, variances = 3 * random(seed, *shape), random(seed + 1, *shape).exp()
    mixture = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(logits=torch.zeros_like(means.movedim(0, -1))),
        torch.distributions.Normal(means.movedim(0, -1), variances.sqrt().movedim(0, -1)),
    )
    chunks = zip(means.split(size), variances.split(size), strict=True)
    for split in (uncertainty.regression(means, variances), uncertainty.regression(chunks)):
        assert_close(split.aleatoric + split.epistemic, mixture.variance)
        assert_close(split.aleatoric, variances.mean(0))
        assert_close(split.mean, mixture.mean)


@given(SHAPES, st.integers(2, 5), SEEDS, st.integers(1, 4), st.sampled_from([1, 1000]))
def test_the_parts_of_a_classification_are_kwons(shape, classes, seed, size, sharpness):
    probs = (sharpness * random(seed, *shape, classes)).softmax(-1)
    mean, outer = probs.mean(0), probs[..., None] * probs[..., None, :]
    in_chunks = uncertainty.classification(iter(probs.split(size)), matrices=True)
    for split in (uncertainty.classification(probs), in_chunks):
        assert_close(split.aleatoric, (probs.diag_embed() - outer).mean(0))
        total = mean.diag_embed() - mean[..., None] * mean[..., None, :]
        assert_close(split.aleatoric + split.epistemic, total)
        assert_close(split.aleatoric_diagonal, split.aleatoric.diagonal(0, -2, -1))
        assert_close(split.epistemic_diagonal, split.epistemic.diagonal(0, -2, -1))
        divergences = (torch.xlogy(probs, probs) - torch.xlogy(probs, mean)).sum(-1)
        assert_close(split.mutual_information, divergences.mean(0))
        entropy = torch.distributions.Categorical(mean).entropy()
        assert_close(split.expected_entropy + split.mutual_information, entropy)


def test_a_variance_for_each_draw_goes_with_the_draws_and_not_the_rows():
    split = uncertainty.regression(torch.zeros(2, 2), torch.tensor([1.0, 3.0]))
    assert split.aleatoric.tolist() == [2.0, 2.0]


def test_a_large_mean_does_not_swamp_a_small_spread():
    means = 1e4 + torch.tensor([-0.125, 0.125]).repeat(50)
    split = uncertainty.regression((mean[None], 0.0) for mean in means)
    assert_close(split.epistemic, torch.tensor(0.125**2), rtol=0.02, atol=0)


def test_the_diagonals_of_many_classes_need_no_matrix():
    split = uncertainty.classification(torch.randn(3, 2, 10**6).softmax(-1))
    assert split.epistemic_diagonal.shape == (2, 10**6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uncertainty.classification(torch.randn(4, 3)), "sum to one"),
        (lambda: uncertainty.classification(torch.ones(4)), "probs must have"),
        (lambda: uncertainty.classification(iter([torch.eye(2)])).epistemic, "matrices=True"),
        (lambda: uncertainty.classification([]), "no draws"),
        (lambda: uncertainty.regression(torch.ones(4, 3), torch.ones(3)), "do not suit"),
        (lambda: uncertainty.regression(torch.ones(4), -1.0), "negative"),
    ],
)
def test_bad_draws_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
