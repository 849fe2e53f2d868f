"""The same tests, in the environment of the newer release."""

from tests.frameworks.torchtitan.test_torchtitan import *  # noqa: F403
