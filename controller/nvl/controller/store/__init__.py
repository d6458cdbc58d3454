"""The two stores, SQLite and etcd, and the one writer that commits the core's changes."""
