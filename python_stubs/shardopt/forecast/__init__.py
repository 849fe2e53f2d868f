"""`python -m shardopt plan`: what an optimizer will ask of each rank, before any is started."""
