"""TFRecord and `tf.train.Example`."""
