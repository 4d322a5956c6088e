"""The time limit of an env's episodes."""

from stable_baselines3.common.vec_env import VecEnv


def get_episode_limit(env: VecEnv) -> int | None:
    """The env's time limit in steps, if it declares one."""
    spec = env.get_attr("spec", indices=[0])[0] if env.has_attr("spec") else None
    # Gymnasium passes a vector env its limit as an argument.
    if limit := getattr(spec, "kwargs", {}).get("max_episode_steps") or getattr(spec, "max_episode_steps", None):
        return limit
    # The TimeLimit wrapper of an unregistered env has no spec, and no public attribute for its limit.
    return env.get_attr("_max_episode_steps", indices=[0])[0] if env.has_attr("_max_episode_steps") else None
