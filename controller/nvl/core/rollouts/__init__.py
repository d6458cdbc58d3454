"""Rolling a site's action, such as a driver upgrade and a reboot, over many nodes."""
