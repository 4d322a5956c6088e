"""How well each offline measure ranks the policies of a run on Pushing2D, by Spearman's correlation with the return.

python -m benchmarks.fitted_q --algos ddpg td3 d4pg --seeds 101 102 103 104 105

Each run trains the packaged config without early stopping, or the write-up's agent from the study pushing2d, and is
evaluated at least 20 times.
"""

import argparse
import tempfile
from contextlib import closing

import pandas as pd

from sb3_ext import zoo
from sb3_ext.evaluation import DiagnosticsCallback, rank_correlations
from sb3_ext.studies.study_file import read_study

ENV_ID = "Pushing2D-v0"
EVALUATION_COUNT = 20
EVAL_EPISODES = 100


def measure_correlations(algo: str, seed: int, timesteps: int | None, uses_study_settings: bool) -> dict[str, float]:
    """Train one run. The step count is included as a baseline, since returns rise during training."""
    if uses_study_settings:
        entry = dict(read_study("pushing2d").variants[algo.upper()].hyperparams)
    else:
        entry = zoo.check_run(zoo.RunSettings(algo, ENV_ID))
    entry.pop("stop_at_success_rate", None)
    entry["n_timesteps"] = timesteps or entry["n_timesteps"]
    settings = zoo.RunSettings(
        algo, ENV_ID, seed, hyperparams=entry, inherit=False, eval_freq=-1, checkpoints=False, device="cpu", verbose=0
    )
    with tempfile.TemporaryDirectory() as directory, closing(zoo.make_eval_env(settings, 50)) as eval_env:
        # One more interval, since the first may end in the warm-up, which has no measures.
        interval = entry["n_timesteps"] // (EVALUATION_COUNT + 2)
        callback = DiagnosticsCallback(
            eval_env,
            n_episodes=EVAL_EPISODES,
            every_steps=interval,
            fitted_q=True,
            measures={"step_count": lambda model, _: model.num_timesteps},
        )
        zoo.train(settings, directory, [callback])
    history = callback.history.dropna()
    return {"evaluations": len(history), **rank_correlations(history), "final return": history["score"].iloc[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algos", nargs="+", default=["d4pg"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101])
    parser.add_argument("--timesteps", type=int, help="default: the packaged config's")
    parser.add_argument("--study-settings", action="store_true", help="for ddpg and td3")
    args = parser.parse_args()
    rows = []
    for seed in args.seeds:
        for algo in args.algos:
            row = measure_correlations(algo, seed, args.timesteps, args.study_settings)
            print(f"{algo}, seed {seed}:", ", ".join(f"{name} {value:.3g}" for name, value in row.items()), flush=True)
            rows.append({"algo": algo, **row})
    print("\nMeans over seeds:")
    print(pd.DataFrame(rows).groupby("algo", sort=False).mean().round(2).to_string())


if __name__ == "__main__":
    main()
