"""Operations on the values in a stream. This layer is independent of stages and event loops."""
