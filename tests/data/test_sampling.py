import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from gdjax.data.sampling import Sampler, permuted, scramble


def orders(size, count):
    words = scramble(jnp.arange(count, dtype=jnp.uint32))[:, None]
    index = jnp.broadcast_to(jnp.arange(size), (count, size))
    return np.asarray(jax.jit(lambda: permuted(index, size, jnp.broadcast_to(words, index.shape)))())


@pytest.mark.parametrize("size", [1, 2, 17, 1000, 100_003])
def test_a_shuffle_is_a_permutation(size):
    assert (np.sort(orders(size, 3)) == np.arange(size)).all()


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_small_permutation_is_equally_likely(size):
    _, counts = np.unique(orders(size, 24_000), axis=0, return_counts=True)
    assert len(counts) == len([*itertools.permutations(range(size))])
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("size", [300, 20_000])
def test_a_batch_varies_as_a_random_sample_does(size):
    means = orders(size, 400_000 // size)[:, : size // 20 * 20].reshape(-1, 20).mean(axis=1)
    assert means.var() == pytest.approx((size**2 - 1) / 12 / 20 * (size - 20) / (size - 1), rel=0.04)


def test_draws_with_replacement_are_uniform():
    rows = np.asarray(Sampler(7, 100, "replacement").indices(jnp.uint32(1), jnp.arange(500)))
    assert stats.chisquare(np.bincount(rows.ravel(), minlength=7)).pvalue > 1e-3


@pytest.mark.parametrize("sampling", ["shuffle", "replacement", "ordered"])
def test_the_largest_data_and_step_do_not_overflow(sampling):
    sampler = Sampler(2**31 - 1, 1000, sampling)
    steps = jnp.array([sampler.steps_per_epoch - 2, 2**31 - 2])
    rows = np.asarray(sampler.indices(jnp.uint32(1), steps))
    assert rows.min() >= 0 and rows.max() > 2**30 and len(np.unique(rows[0])) == 1000
