"""Code that several nvlctl programs share, such as config, TLS, logging and hostlists."""
