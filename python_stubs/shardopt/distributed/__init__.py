"""The owner exchange: who holds which pieces, who owns which matrices, and the traffic between."""
