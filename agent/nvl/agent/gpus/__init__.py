"""Reading GPUs and their NVLinks through NVML, and judging the readings."""
