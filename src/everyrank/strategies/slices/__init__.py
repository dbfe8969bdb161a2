"""`tensor_slices`: tensor parallelism whose bits do not depend on the number of ranks."""
