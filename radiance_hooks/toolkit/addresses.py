"""Where weights lie. Bound kernels and CUDA graphs hold these addresses, and a reload may change them."""

from typing import Any


def addresses_of(*modules: Any) -> list[int]:
    """Of the modules' own parameters, without their children's."""
    return [part.data_ptr() for module in modules for part in module._parameters.values() if part is not None]
