"""`model.mode: accompany`: the same LLaMA, trained to play along with a melody."""
