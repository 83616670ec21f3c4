"""The parts that a decoder is composed of. Each loads only its rank's slice."""
