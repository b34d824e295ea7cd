"""What the benchmarks share: cases, races between rivals, and reports."""
