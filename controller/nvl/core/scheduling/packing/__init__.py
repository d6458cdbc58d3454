"""Defragmentation as a problem of counts: which jobs must move so that some slices fit."""
