"""Finding congestion and packet loss in ports' counters, and the parts to blame."""
