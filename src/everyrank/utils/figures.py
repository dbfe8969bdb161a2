"""The look that all figures of the report share."""

import matplotlib
from matplotlib.figure import Figure

matplotlib.rcParams.update(
    {
        "axes.spines.right": False,
        "axes.spines.top": False,
        "font.size": 9,
        "svg.hashsalt": "everyrank",
        "text.parse_math": False,  # A name with dollar signs is still a name.
    }
)


def new_figure(width: float = 4.4, height: float = 2.8) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")
