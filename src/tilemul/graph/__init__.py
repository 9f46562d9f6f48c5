"""Whole models as graphs, which run as native programs. It knows no framework."""
