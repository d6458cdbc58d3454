"""The site's certificate authority, which both `nvlctl pki` and the controller use."""
