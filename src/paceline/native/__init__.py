"""The native boundary: the only package that imports llama_cpp or ctypes."""
