"""An option assigned between steps, as a framework's callback does, is checked like any other."""

import pytest

from tests.support.problem import new_criterion


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("init", "labl", ValueError),
        ("update_every", 2.5, TypeError),
        ("update_every", 0, ValueError),
        ("ignore_index", None, TypeError),
        ("reduction", "avg", ValueError),
        ("label_smoothing", 1.5, ValueError),
        ("backend", "gpu", ValueError),
        ("process_group", [0, 1], TypeError),
    ],
)
def test_a_bad_value_is_refused_and_the_old_one_kept(name, value, error):
    criterion = new_criterion()
    before = getattr(criterion, name)
    with pytest.raises(error, match=f"{name} must be"):
        setattr(criterion, name, value)
    assert getattr(criterion, name) == before
