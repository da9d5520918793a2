import jax
import pytest

jax.config.update("jax_default_matmul_precision", "highest")  # GPUs default to TF32


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
