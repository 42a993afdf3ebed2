import functools
from collections import Counter

import pytest
import torch

from tests.support.comparison import Comparison
from tests.support.tables import DRAWS

# Triton's interpreter takes minutes over these. It runs every fifth case with each kind of table,
# and leaves the others to the sweep.
SLOW_TO_INTERPRET = {
    "test_a_pass_over_gathered_rows_writes_its_outputs_and_nothing_else",
    "test_all_options_together",
    "test_an_ignored_row_takes_no_upstream_gradient",
    "test_both_calls_add_their_metrics_once",
    "test_class_counts",
    "test_class_counts_with_options",
    "test_draw_counts",
    "test_labels_that_change_now_and_then_follow_the_rule",
    "test_masking_classes_that_have_mass",
    "test_masking_under_each_option",
    "test_metrics_of_special_rows",
    "test_no_bias_by_class_position_or_size",
    "test_opcheck",
    "test_padded_rows_have_the_bits_of_contiguous_ones",
    "test_streams_follow_the_rule",
    "test_the_argmax_is_the_first_of_a_tie",
    "test_the_draws_are_even_sorted_and_never_masked",
    "test_the_draws_are_unbiased",
    "test_the_draws_do_not_depend_on_the_batch_or_the_address",
    "test_the_gap_is_1000_below_the_largest_logit_wherever_that_is",
    "test_the_head_follows_the_formula",
    "test_the_loss_follows_the_formula",
    "test_the_row_has_the_bits_of_a_new_samples",
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if "triton-interpreted" in item.name and item.originalname in SLOW_TO_INTERPRET:
            kind = item.originalname, "sampled" in item.callspec.id
            if seen[kind] % 5:
                item.add_marker(pytest.mark.sweep)
            seen[kind] += 1


@pytest.fixture(params=[None, DRAWS], ids=["dense", "sampled"])
def compare(request, backend):
    """Makes a ``Comparison`` on each back end, with each kind of table."""
    return functools.partial(Comparison, backend, draws=request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
