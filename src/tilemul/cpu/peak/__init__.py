"""Measuring this CPU's arithmetic and memory."""
