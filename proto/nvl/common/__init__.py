"""What every nvlctl program needs: config, TLS, logging and hostlists."""
