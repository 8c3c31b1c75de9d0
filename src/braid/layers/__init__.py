"""The parts that model families share, each written once against `Ops`."""
