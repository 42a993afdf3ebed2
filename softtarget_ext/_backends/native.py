"""Loads the compiled module, which reads its operands by name (``csrc/from_python.h``)."""

from .interface import Unavailable

try:
    import softtarget_ext._native as module

    unavailable = None
except ModuleNotFoundError:
    unavailable = Unavailable(
        "the native module was not built; reinstall with a C++ compiler, "
        "or use `pip install -e .` in a source checkout"
    )
except ImportError as error:
    unavailable = Unavailable(f"the native module failed to load: {error}", is_broken=True)

__all__ = ["module", "unavailable"]
