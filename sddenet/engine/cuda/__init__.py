"""Running on a GPU through CuPy, or in Numba's CUDA simulator through NumPy."""
