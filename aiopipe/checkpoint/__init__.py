"""The checkpoint format: value codecs, the serialized blob and its file."""
