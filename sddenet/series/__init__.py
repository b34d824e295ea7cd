"""The model of a series that a generator holds, in NumPy. Arrays are (component, path) or (component, path, time)."""
