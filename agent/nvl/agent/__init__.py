"""The node agent: reads the hardware, names faults and runs assigned jobs."""
