"""Where a candidate runs: on this machine's own runtime, on TFLite Micro, or on a device that SSH reaches."""
