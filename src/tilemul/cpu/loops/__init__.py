"""Contractions with too little reuse for a microkernel."""
