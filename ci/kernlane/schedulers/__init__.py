"""Runs that are spread over many machines, by Slurm or by GitHub Actions."""
