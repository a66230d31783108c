"""One model across several machines. Rank 0 runs it, and the others run layers when asked."""
