"""The helpers of race.py and diagnose.py. Each belongs to one command, and no trainer uses any."""
