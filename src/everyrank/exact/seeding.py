"""Seeds the global generators from a place in the run, so that no earlier draw matters."""

import random

import numpy as np
import torch

from everyrank.exact.order import derive_seed


def seed_everything(*parts: object) -> None:
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
