"""The words in which every recipe compares its model with a baseline."""


def relation(least_gain: float, most_gain: float) -> str:
    """From the ends of an interval for the model's gain."""
    return "beats" if least_gain > 0 else "loses to" if most_gain < 0 else "cannot be told apart from"
