"""Long runs on loopback that check every reply: `python -m benchmarks.soak`."""
