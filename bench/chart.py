"""Draws segred's lead over the best peer, for one or two cases of each family."""

from pathlib import Path

from . import catalogue
from .report import Run, best_peer


def draw(run: Run, path: Path) -> None:
    import matplotlib.pyplot as plt

    raced = {each["case"]: peer for each in run["results"] if (peer := best_peer(each))}
    charted = {case.name: raced[case.name] for case in catalogue.CHARTED if case.name in raced} or raced
    figure, axes = plt.subplots(figsize=(9, 1.3 + 0.32 * len(charted)), layout="constrained")
    bars = axes.barh(list(charted), [ratio for _, ratio in charted.values()], color="#2a78b5")
    axes.bar_label(bars, [f" {ratio:.1f} x {name}" for name, ratio in charted.values()])
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="Best peer's time / deterministic segred's", xmargin=0.35)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(run["hardware"])
    figure.savefig(path, dpi=100)
    plt.close(figure)
