from pathlib import Path

from tests.common import finished, python


def test_on_four_devices():
    checks = Path(__file__).with_name("four_devices.py")
    finished(python("-m", "pytest", "-q", "--tb=short", checks, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4"), 900)
