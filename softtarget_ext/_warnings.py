"""Warnings about a set-up that runs, but is probably not what was meant."""

import warnings


class SoftTargetWarning(UserWarning):
    """Training goes on, but probably not as intended. Each is given once for a criterion."""

    __module__ = "softtarget_ext"


def warn(message: str) -> None:
    warnings.warn(message, SoftTargetWarning, stacklevel=3)
