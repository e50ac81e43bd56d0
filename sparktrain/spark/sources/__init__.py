"""The user's rows, from a DataFrame, an RDD or arrays, checked and packed."""
