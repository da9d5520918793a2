import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdjax.run.masking import updated_if


@pytest.mark.parametrize("condition", [True, False])
def test_each_leaf_is_its_own_old_or_new_value(condition):
    def update(a, b, c, d, e, f):
        total = a + b
        return total * c, total, total, d, a, 7.0  # read again, shared, kept, swapped in and constant

    old = tuple(jnp.arange(1.0, 7))
    found = jax.jit(lambda condition, old: updated_if(condition, lambda: update(*old), old))(condition, old)
    np.testing.assert_array_equal(found, update(*old) if condition else old)
