"""One path from a file to its records: CSV, workbooks, JSON, JSON Lines, Parquet and Arrow."""
