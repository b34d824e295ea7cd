"""CUDA, where a block owns a tile."""
