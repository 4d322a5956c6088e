"""Env steps that D4PG needs to solve a task with and without demonstrations, with Gaussian action noise of 0.15.

sb3-ext train --algo d4pg --env Pushing2D-v0
sb3-ext enjoy logs/d4pg/Pushing2D-v0_1 --episodes 10 --record pushing-v0
python -m benchmarks.demonstrations Pushing2D-v0 pushing-v0 --seeds 101 102 103 104 105 --max-steps 4000 --interval 250
"""

import argparse
import math
from dataclasses import replace
from statistics import median
from typing import Any

import envs  # noqa: F401
from benchmarks.goal_tasks import EVAL_SEED_OFFSET
from benchmarks.tables import print_header, print_row
from sb3_ext import D4PG, NormalNoise, make_vec_env
from sb3_ext.evaluation import PeriodicEvalCallback, StopWhenSolved, get_task
from sb3_ext.replay.demonstrations import DEFAULT_DEMONSTRATION_RATIO, DemonstrationSource

SUCCESS_EPISODE_COUNT = 200
RETURN_EPISODE_COUNT = 20
# No demonstrations, demonstrations in the replay buffer alone, and those with behavior cloning.
VARIANTS = ("none", "replay", "cloning")


def count_steps_to_solve(
    env_id: str,
    seed: int,
    max_steps: int,
    interval: int,
    demonstrations: DemonstrationSource | None,
    demonstration_ratio: float = DEFAULT_DEMONSTRATION_RATIO,
    **settings: Any,
) -> float:
    """Return the step of the first deterministic evaluation that solves the task twice in a row, or infinity."""
    task = get_task(env_id)
    if not task.is_solved_by_evaluation:
        task = replace(task, solved_eval_return=task.solved_return)
    model = D4PG("MlpPolicy", make_vec_env(env_id, seed=seed), action_noise=NormalNoise(0.15), seed=seed, **settings)
    if demonstrations is not None:
        model.load_demonstrations(demonstrations, demonstration_ratio)
    eval_env = make_vec_env(env_id, RETURN_EPISODE_COUNT, seed=EVAL_SEED_OFFSET * (seed + 1))
    episode_count = RETURN_EPISODE_COUNT if task.solved_success_rate is None else SUCCESS_EPISODE_COUNT
    evaluation = PeriodicEvalCallback(
        eval_env, episode_count, every_steps=interval, min_success_rate=task.solved_success_rate
    )
    stop = StopWhenSolved(task, evaluation, reevaluate=True)
    model.learn(max_steps, [evaluation, stop])
    return math.inf if stop.solved_step is None else stop.solved_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env_id")
    parser.add_argument("dataset", help="a Minari dataset's directory or id")
    parser.add_argument("--seeds", nargs="+", type=int, default=[101])
    parser.add_argument("--max-steps", type=int, default=10_000)
    parser.add_argument("--interval", type=int, default=500, help="steps between evaluations")
    parser.add_argument("--behavior-cloning-weight", type=float, default=1.0)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    args = parser.parse_args()
    print_header(f"{args.env_id}: steps to solve", *(f"seed {seed}" for seed in args.seeds), "median")
    for name in args.variants:
        dataset = None if name == "none" else args.dataset
        weight = args.behavior_cloning_weight if name == "cloning" else 0.0
        step_counts = [
            count_steps_to_solve(
                args.env_id, seed, args.max_steps, args.interval, dataset, behavior_cloning_weight=weight
            )
            for seed in args.seeds
        ]
        print_row(name, *(f"{step_count:,.0f}" for step_count in (*step_counts, median(step_counts))))


if __name__ == "__main__":
    main()
