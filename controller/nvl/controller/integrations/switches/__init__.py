"""Reading the health of NVSwitch trays."""
