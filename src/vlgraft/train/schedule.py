"""The learning rate of each step."""

import math


def rate_factors(warmup: float, num_steps: int) -> list[float]:
    """Linear warm-up, then cosine decay. Neither end reaches 0, so no step is wasted."""
    num_warmup = math.ceil(warmup * num_steps)
    num_decay = num_steps - num_warmup
    rising = [(step + 1) / (num_warmup + 1) for step in range(num_warmup)]
    falling = [(1 + math.cos(math.pi * step / num_decay)) / 2 for step in range(num_decay)]
    return rising + falling
