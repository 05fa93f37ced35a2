"""Detection of input files that differ from those that a checkpoint or cache was created with.

- `checksums`: the checksum of the bytes that were read from one file.
- `consumed_files`: those checksums for a list of files, in bounded space.
- `manifest`: the names, sizes and sampled digests of a list of files, read or not.
- `fingerprint`: a manifest and its checksums together, which is what is stored.
- `path_lists`: checksums of the files that inner readers open from a list of paths.
"""
