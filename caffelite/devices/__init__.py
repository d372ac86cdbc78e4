"""Host and CUDA: memory, formats, launches and library loading. Internal."""
