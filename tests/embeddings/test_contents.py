import numpy as np
import pytest
from scipy import stats

from sparktrain.embeddings.contents import Contents, Distribution, Table

IDS = np.array([0, 1, -1, 2**63 - 1, -(2**63), 2**32, 12345])


def table(kind="uniform", centre=0.0, scale=1.0, width=8, input_dim=None):
    return Table("0", "items", input_dim, width, Distribution(kind, centre, scale))


@pytest.mark.parametrize("kind", ["uniform", "normal", "truncated_normal"])
def test_a_vector_depends_on_the_seed_and_its_id_and_on_nothing_else(kind):
    rows = table(kind).initial_vectors(3, IDS)
    among_many = table(kind).initial_vectors(3, np.concatenate([np.arange(9000), IDS[::-1]]))
    np.testing.assert_array_equal(among_many[-len(IDS) :], rows[::-1])
    assert len(np.unique([rows, table(kind).initial_vectors(4, IDS)])) == 2 * rows.size


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("uniform", stats.uniform(-1, 4)),
        ("normal", stats.norm(1, 2)),
        ("truncated_normal", stats.truncnorm(-2, 2, 1, 2)),
    ],
)
@pytest.mark.parametrize("stride", [1, 2**32])
def test_vectors_have_their_distribution_and_neighbours_are_unrelated(kind, expected, stride):
    rows = table(kind, 1.0, 2.0).initial_vectors(0, np.arange(20_000) * stride)
    assert stats.kstest(rows.ravel(), expected.cdf).pvalue > 0.001
    correlations = np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(16)
    assert np.abs(correlations).max() < 0.03


def test_held_vectors_are_found_in_any_order_and_others_are_as_they_start():
    contents = Contents(3, IDS[:4], np.arange(4, dtype=np.float32)[:, None])
    found = contents.look_up(table(width=1), IDS[::-1])
    assert found[3:, 0].tolist() == [3, 2, 1, 0]
    np.testing.assert_array_equal(found[:3], table(width=1).initial_vectors(3, IDS[:3:-1]))


def test_an_id_outside_a_fixed_size_is_named():
    assert table().out_of_range(IDS) is None
    assert table(input_dim=2).out_of_range(IDS[:2]) is None
    assert (
        table(input_dim=2).out_of_range(np.array([1, 2]))
        == "The table 'items' was given the id 2, but its ids are 0 to 1"
    )
    assert "the id -1," in table(input_dim=2).out_of_range(IDS)
