"""Links with a site's other systems. Each runs, waits and fails on its own."""
