"""The policies of SB3's DQN, with atomic `save` and restricted `load`."""

from stable_baselines3.dqn import policies

from sb3_ext.common.serialization import SafePolicyMixin


class QPolicy(SafePolicyMixin, policies.DQNPolicy):
    """`"MlpPolicy"`."""


class QCnnPolicy(SafePolicyMixin, policies.CnnPolicy):
    """`"CnnPolicy"`."""


class QMultiInputPolicy(SafePolicyMixin, policies.MultiInputPolicy):
    """`"MultiInputPolicy"`."""
