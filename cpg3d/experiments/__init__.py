"""Studies, sweeps and comparisons of runs."""
