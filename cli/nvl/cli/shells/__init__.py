"""This machine's end of a shell: its terminal and standard streams, or a listening port."""
