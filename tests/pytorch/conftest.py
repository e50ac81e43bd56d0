"""end_to_end/test_pytorch.py runs the tests of this folder, in an environment that has PyTorch and no Keras."""

import pytest


@pytest.fixture(scope="session")
def spark():
    """Two executors, in processes of their own."""
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local-cluster[2,1,1024]").config("spark.sql.shuffle.partitions", "2")
    session = builder.config("spark.ui.enabled", "false").config("spark.ui.showConsoleProgress", "false").getOrCreate()
    yield session
    session.stop()
