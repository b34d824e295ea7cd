"""The CPU, where a tile's paths are SIMD lanes."""
