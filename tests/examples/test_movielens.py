import re
import sys

import pytest

from examples import movielens

pytestmark = pytest.mark.slow


def test_the_recommender_beats_the_mean_rating_from_its_saved_file(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["movielens.py", "--epochs", "1", "--output", str(tmp_path / "m.keras")])
    movielens.main()
    found = float(re.search(r"Test RMSE: (\S+)", capsys.readouterr().out)[1])
    assert found < 0.92 * movielens.ratings()[1].rating.std()
