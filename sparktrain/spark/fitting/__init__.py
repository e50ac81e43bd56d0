"""A fit on Spark: its shards, and the tasks that are its workers."""
