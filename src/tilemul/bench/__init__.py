"""The benchmark: tilemul against whichever peers are installed. Run `python -m tilemul.bench`."""
