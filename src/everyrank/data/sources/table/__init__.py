"""Tables: each row is a sample with `features` (float32) and a `label`."""
