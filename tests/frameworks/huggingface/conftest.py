"""The framework is slow to import, so the ranks are forked from a process that has done it."""

from multiprocessing import forkserver

forkserver.set_forkserver_preload(
    ["shardopt", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"]
)
forkserver.ensure_running()
