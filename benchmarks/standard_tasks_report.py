"""Sets the rows that `standard_tasks` printed beside the published results, as a table and a figure.

python -m benchmarks.standard_tasks --interval 10000 > rows.md
python -m benchmarks.standard_tasks_report rows.md docs/images/learning-curves.png
"""

import argparse
from importlib.resources import files
from pathlib import Path

import pandas as pd
import yaml
from matplotlib.figure import Figure

from benchmarks.standard_tasks import TASKS
from benchmarks.tables import print_header, print_row

STEP_COUNT = 100_000
MAX_NORMALIZED_RETURN = 1.5
REFERENCE_STYLES = {"SimbaV2": ("#D55E00", "^"), "SAC": ("#009E73", "s"), "original D4PG": ("#777777", "D")}

type Curves = dict[str, dict[int, float]]


def read_rows(path: Path) -> pd.DataFrame:
    """D4PG's evaluations, with the columns task, seed, steps, seconds and mean_return."""
    rows = [line.split("|")[2:-1] for line in path.read_text(encoding="utf-8").splitlines() if "| D4PG |" in line]
    records = [(task.strip(), *map(int, numbers)) for task, *numbers in rows]
    return pd.DataFrame(records, columns=["task", "seed", "steps", "seconds", "mean_return"])


def read_references(task: str) -> Curves:
    """Each published curve of `task` up to `STEP_COUNT`, from the packaged study."""
    study = yaml.safe_load((files("zoo_configs") / "studies" / "standard-tasks.yml").read_text(encoding="utf-8"))
    env_id = task if "-v" in task else f"dm_control/{task}-v0"
    return {
        reference["name"]: {steps: value for steps, value in reference["returns"][env_id] if steps <= STEP_COUNT}
        for reference in study["references"]
        if env_id in reference["returns"]
    }


def print_scores(rows: pd.DataFrame, tasks: list[str]) -> None:
    print_header("task", "return of each seed", "SAC", "SimbaV2", "ours / SimbaV2", "CPU minutes")
    ratios = []
    for task in tasks:
        final = rows[(rows.task == task) & (rows.steps == STEP_COUNT)]
        sac, simba = (read_references(task)[name][STEP_COUNT] for name in ("SAC", "SimbaV2"))
        ratios.append(min(final.mean_return.mean() / simba, MAX_NORMALIZED_RETURN))
        returns = ", ".join(map(str, final.mean_return))
        print_row(task, returns, f"{sac:.0f}", f"{simba:.0f}", f"{ratios[-1]:.2f}", f"{final.seconds.mean() / 60:.0f}")
    print_row("mean", "", "", "", f"{sum(ratios) / len(ratios):.2f}", "")


def draw_curves(rows: pd.DataFrame, tasks: list[str], path: Path) -> None:
    column_count = (len(tasks) + 1) // 2
    figure = Figure(figsize=(max(9, 2.6 * column_count), 4.6), layout="constrained")
    handles = {}
    for index, task in enumerate(tasks):
        ax = figure.add_subplot(2, column_count, index + 1, title=task, xlim=(0, 1.04 * STEP_COUNT / 1000))
        returns = rows[rows.task == task].groupby("steps").mean_return.agg(["mean", "min", "max"])
        (handles["sb3-ext"],) = ax.plot(returns.index / 1000, returns["mean"], color="#0072B2")
        ax.fill_between(returns.index / 1000, returns["min"], returns["max"], color="#0072B2", alpha=0.2, linewidth=0)
        for name, curve in read_references(task).items():
            color, marker = REFERENCE_STYLES[name]
            thousands = [steps / 1000 for steps in curve]
            (handles[f"{name} (published)"],) = ax.plot(thousands, list(curve.values()), marker + ":", color=color)
        ax.set_ylim(bottom=0)
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.supxlabel("thousands of env steps", fontsize="medium")
    figure.supylabel("evaluation return", fontsize="medium")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("figure", type=Path)
    flags = parser.parse_args()
    rows = read_rows(flags.rows)
    finished_runs = rows.loc[rows.steps == STEP_COUNT, ["task", "seed"]]
    rows = rows.merge(finished_runs)
    tasks = [task for task in TASKS if task in set(rows.task)]
    print_scores(rows, tasks)
    draw_curves(rows, tasks, flags.figure)


if __name__ == "__main__":
    main()
