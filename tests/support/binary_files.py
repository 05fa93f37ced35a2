"""Encoders for the binary file formats, independent of the code under test."""

import io
import struct
import tarfile

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq


def encode_checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def make_tfrecord_header(length):
    return struct.pack("<Q", length) + encode_checksum(struct.pack("<Q", length))


def make_tfrecord(records):
    return b"".join(
        make_tfrecord_header(len(record)) + record + encode_checksum(record) for record in records
    )


def encode_varint(number):
    number %= 2**64
    return (
        bytes([number])
        if number < 128
        else bytes([number & 127 | 128]) + encode_varint(number >> 7)
    )


def encode_field(number, content):
    return encode_varint(number << 3 | 2) + encode_varint(len(content)) + content


def make_example(**features):
    """Encode a `tf.train.Example`. The first value of each feature determines its type."""

    def encode_feature(values):
        if not values or isinstance(values[0], int):
            return encode_field(
                3, encode_field(1, b"".join(map(encode_varint, values))) if values else b""
            )
        if isinstance(values[0], float):
            return encode_field(2, encode_field(1, struct.pack(f"<{len(values)}f", *values)))
        return encode_field(1, b"".join(encode_field(1, value) for value in values))

    entries = [
        encode_field(1, name.encode()) + encode_field(2, encode_feature(v))
        for name, v in features.items()
    ]
    return encode_field(1, b"".join(encode_field(1, entry) for entry in entries))


def make_tar(members, format=tarfile.PAX_FORMAT):
    """Encode a tar archive from `(name, content)` or `(name, content, type)` tuples."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, content, *member_type in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            info.type = member_type[0] if member_type else tarfile.REGTYPE
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def make_parquet(columns, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, **options)
    return buffer.getvalue()


def read_outcomes(ds):
    """Return the elements and element errors, and the fatal error, which is one that repeats."""
    results = []
    previous_error = None
    with ds.iterator() as iterator:
        while True:
            try:
                results.append(next(iterator))
            except StopIteration:
                return results, None
            except Exception as error:
                if (str(error), error.__notes__) == previous_error:
                    return results[:-1], error
                results.append(error)
                previous_error = (str(error), error.__notes__)
