"""Decoders and encoders of file formats."""
