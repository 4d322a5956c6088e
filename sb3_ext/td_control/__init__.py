"""Q-learning and SARSA with a network that has one output for each action."""

from sb3_ext.td_control.q_learning import QLearning
from sb3_ext.td_control.sarsa import SARSA

__all__ = ["SARSA", "QLearning"]
