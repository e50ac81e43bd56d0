import pytest

from sparktrain.worker.loss_checks import ReportedLoss


@pytest.mark.parametrize(
    ("first", "last", "merged", "worse"),
    [
        (4.5, 1.9, [2.5, 2.7] * 8, 2.6),
        (-1.0, -3.0, [-2.0] * 16, -2.0),
        (4.5, 1.9, [2.0] * 16, None),
        (2.3, 0.001, [0.02] * 16, None),  # Each worker has learned its own rows by heart.
        (4.5, 1.9, [40.0] + [1.9] * 15, None),  # One batch holds an outlier.
        (4.5, 1.9, [None], None),
    ],
)
def test_only_a_clear_shortfall_counts(first, last, merged, worse):
    reported = ReportedLoss()
    reported.add(first, 4)
    reported.add(last, 100)
    assert reported.shortfall(merged) == pytest.approx(worse)


def test_a_healthy_model_is_not_evaluated_further():
    reported, losses = ReportedLoss(), iter([1.1, 0.8, 5.0])
    reported.add(1.0, 10)
    assert reported.shortfall(losses) is None
    assert list(losses) == [5.0]
