"""The ranks that the tests share."""

from shardopt.check.pool import Pools

run = Pools().run
