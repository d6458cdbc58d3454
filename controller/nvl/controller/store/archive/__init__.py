"""The history: finished jobs, events and closed incidents, behind the window that the store has."""
