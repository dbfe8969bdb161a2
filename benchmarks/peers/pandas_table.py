"""Reads a CSV file, splits it, takes its statistics and saves it: pandas_table.py CSV FOLDER"""

import sys

import pandas as pd

rows = pd.read_csv(sys.argv[1])
test = rows.sample(frac=0.2, random_state=0)
train = rows.drop(test.index)
train.agg(["mean", "std"]).to_json(f"{sys.argv[2]}/statistics.json")
for name, split in (("train", train), ("test", test)):
    split.astype("float32").to_parquet(f"{sys.argv[2]}/{name}.parquet", compression="zstd")
