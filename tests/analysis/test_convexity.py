import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdjax import analysis, problems

KEY = np.array([0, 1], np.uint32)
RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(40, 3)).astype("float32"), RNG.normal(size=(3, 4)).astype("float32")
SIGNS = np.append(-0.1, np.ones(1999)).astype("float32")

CONVEX = {
    "linear": (lambda x: jnp.sum(x), np.ones(5)),
    "linear with cancellation": (lambda x: jnp.sum(jax.lax.optimization_barrier(x + 1e5) - 1e5), np.ones(5)),
    "offset": (lambda x: 1e8 + x @ x, np.ones(5)),
    "kinked": (lambda x: jnp.max(abs(x)), np.ones(5)),
    "flat directions": (lambda x: jnp.sum(x) ** 2, np.array([1e3, -1e3])),
    "half a domain": (lambda x: x - jnp.log(x), 0.5),
    "separated softmax": (lambda w: problems.softmax_loss(w, (X, (X @ W).argmax(1))), 300 * W),
}
NOT_CONVEX = {
    "at a minimum": (problems.himmelblau().loss, np.array([3.0, 2.0])),
    "one direction in 2000": (lambda x: jnp.sum(SIGNS * x * x), np.zeros(2000)),
    "no curvature anywhere": (lambda x: -abs(x), 1.0),
    "tiny": (lambda x: 1e-20 * jnp.sin(x), 1.0),
    "network": (lambda p: jnp.mean((jax.nn.relu(X @ p["in"]) @ p["out"] - 1) ** 2), {"in": W, "out": W[0]}),
}


@pytest.mark.parametrize("name", CONVEX)
def test_rounding_is_never_taken_for_a_witness(name):
    found = analysis.convexity(*CONVEX[name], key=KEY, chords=300)
    assert found.witness is None and found.chords > 50
    assert "not a proof" in repr(found)


@pytest.mark.parametrize("name", NOT_CONVEX)
def test_a_witness_can_be_checked_by_hand(name):
    loss, params = NOT_CONVEX[name]
    witness = analysis.convexity(loss, params, key=KEY).witness
    middle = jax.tree.map(lambda a, b: (a + b) / 2, witness.a, witness.b)
    a, between, b = (float(jax.jit(loss)(point)) for point in (witness.a, middle, witness.b))
    assert 0 < between - (a + b) / 2 == pytest.approx(witness.excess, rel=0.01, abs=0)


def test_radius_sets_how_far_it_looks():
    assert analysis.convexity(*NOT_CONVEX["at a minimum"], key=KEY, radius=0.05).witness is None


def test_the_result_is_no_boolean():
    with pytest.raises(TypeError, match="witness"):
        bool(analysis.convexity(jnp.square, 1.0, key=KEY))
