"""Reads weights from the files of a checkpoint."""
